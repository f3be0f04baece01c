"""Sockets, the gRPC server and channel, and the chain of interceptors. Knows no feature."""
