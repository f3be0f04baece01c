"""Container events for every subscriber, on every runtime."""
