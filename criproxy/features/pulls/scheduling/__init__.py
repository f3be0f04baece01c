"""Decides which pulls run, pause and time out. Nothing here does I/O or waits."""
