"""Where loads are committed."""
