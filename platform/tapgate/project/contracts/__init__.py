"""Contract files: reading, freezing and comparing them."""
