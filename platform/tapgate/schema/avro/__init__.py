"""Avro schemas, to and from the type model."""
