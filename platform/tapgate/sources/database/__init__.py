"""The `database` source. A package for each kind of database implements `base.py`; all else is shared."""
