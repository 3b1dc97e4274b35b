"""The run: reading, staging, checkpoints and commits."""
