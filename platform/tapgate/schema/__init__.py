"""The one type model, its names and values, and conversions to and from it."""
