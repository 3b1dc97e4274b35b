"""Avro container files, and documents as Avro records."""
