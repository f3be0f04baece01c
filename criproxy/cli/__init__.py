"""The `criproxy` command."""
