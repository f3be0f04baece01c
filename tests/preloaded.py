"""What the parent of the forks in `forking` has loaded. It must start no thread, and make no gRPC call."""

import gc
import importlib
import os

gc.disable()
os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0")  # as `main` does, before gRPC loads

for module in ("cli.main", "cli.serve", "daemon", "client", "admin.output", "features.resize.cel.program"):
    importlib.import_module(f"criproxy.{module}")
for module in ("uvloop", "pytest", "tests.forking"):  # a fork imports its parent's main module, too
    importlib.import_module(module)
features = importlib.import_module("criproxy.features")
for name in features.FEATURES:
    entry = features.entry(name)
    for path in filter(None, (entry.feature, entry.service, entry.metrics)):
        features.part(name, path)
gc.freeze()
gc.enable()
