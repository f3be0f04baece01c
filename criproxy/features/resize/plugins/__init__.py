"""The daemon's side of resize plugins."""
