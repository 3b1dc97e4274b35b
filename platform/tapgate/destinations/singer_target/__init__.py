"""Any Singer target, with a companion destination for state and bad records."""
