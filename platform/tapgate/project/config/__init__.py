"""The settings of `tapgate.yaml` and of `tapgate load`, and how they are read."""
