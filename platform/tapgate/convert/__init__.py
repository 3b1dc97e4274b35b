"""Convert schemas and documents, with no load: `tapgate schema` and `tapgate convert`."""
