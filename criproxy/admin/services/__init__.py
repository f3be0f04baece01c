"""One gRPC service for the daemon and one for each feature."""
