"""Fault injection. `rule` and `book` decide without I/O; `injector`, `waiting` and `streams` wait."""
