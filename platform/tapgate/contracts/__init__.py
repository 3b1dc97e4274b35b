"""The gate that sorts records into rows and bad records."""
