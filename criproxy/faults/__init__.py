"""The faults feature."""
