"""XSD types as the type model."""
