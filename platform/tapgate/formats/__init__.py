"""Reading records from files and Arrow data."""
