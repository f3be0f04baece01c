"""The resize feature."""
