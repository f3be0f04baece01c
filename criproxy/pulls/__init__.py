"""The pulls feature."""
