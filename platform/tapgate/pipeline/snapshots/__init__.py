"""Snapshots that outlast a run."""
