"""The one stream through which features report, and the typed notices that travel on it."""
