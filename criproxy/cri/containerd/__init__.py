"""Views of the messages of containerd's own API."""
