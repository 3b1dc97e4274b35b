"""The Singer tap for files."""
