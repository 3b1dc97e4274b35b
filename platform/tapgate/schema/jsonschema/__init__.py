"""JSON Schema, to and from the type model."""
