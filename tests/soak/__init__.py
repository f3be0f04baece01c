"""A seeded, bounded chaos run on the real node: `python -m tests.soak --help`. It needs no pytest."""

import os

# Else grpcio remarks on every connection that the run breaks.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
