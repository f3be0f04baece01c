"""Public: a simulated runtime, a small kubelet, a real daemon and faults for tests.

The names load on first use, so that pytest can find our plugin without importing gRPC.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from criproxy.testing.daemon import Daemon
    from criproxy.testing.fault import Fault
    from criproxy.testing.kubelet import FakeKubelet, FakePod
    from criproxy.testing.proxy import Proxy
    from criproxy.testing.simulator import SimulatedRuntime

__all__ = ["Daemon", "FakeKubelet", "FakePod", "Fault", "Proxy", "SimulatedRuntime"]

_MODULES = {
    "Daemon": "daemon",
    "FakeKubelet": "kubelet",
    "FakePod": "kubelet",
    "Fault": "fault",
    "Proxy": "proxy",
    "SimulatedRuntime": "simulator",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
