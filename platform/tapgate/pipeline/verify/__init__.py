"""Comparing a source with its copy, and mending the rows that differ."""
