"""The sensors of a source."""
