"""The project file, tapgate.yaml."""
