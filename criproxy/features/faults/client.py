"""`Client.faults`."""

import builtins
import json
from collections.abc import Mapping
from typing import Any

from criproxy.admin.connection import Connection, explained
from criproxy.admin.v1 import faults_pb2 as pb
from criproxy.admin.v1.faults_pb2_grpc import FaultsStub


class Faults:
    """Arms, awaits and releases faults. The daemon must run with `--enable-faults`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = FaultsStub(connection.channel)
        self._seconds = connection.timeout_seconds

    def apply(self, faults: str | Mapping[str, Any], *, filename: str = "") -> builtins.list[pb.Fault]:
        """Arm the Faults in YAML or JSON text, or one given as a mapping. `filename` is for errors."""
        text = faults if isinstance(faults, str) else json.dumps(dict(faults), ensure_ascii=False)
        request = pb.ApplyFaultsRequest(text=text, filename=filename)
        with explained(self._connection.path):
            return list(self._stub.ApplyFaults(request, timeout=self._seconds).faults)

    def list(self) -> builtins.list[pb.Fault]:
        """In name order, spent and expired ones included."""
        with explained(self._connection.path):
            return list(self._stub.ListFaults(pb.ListFaultsRequest(), timeout=self._seconds).faults)

    def get(self, name: str) -> pb.Fault:
        with explained(self._connection.path):
            return self._stub.GetFault(pb.GetFaultRequest(name=name), timeout=self._seconds)

    def wait(self, name: str, hits: int = 1, *, timeout_seconds: float = 30.0) -> pb.Fault:
        """Until it has that many hits in all. Raises after the timeout, or as soon as it never will."""
        request = pb.WaitFaultRequest(name=name, hits=hits, timeout_seconds=timeout_seconds)
        # The daemon keeps the time, since it can say how far the fault got. It also judges a bad timeout.
        patience_seconds = self._seconds + timeout_seconds if 0 <= timeout_seconds < 1e9 else None
        with explained(self._connection.path):
            return self._stub.WaitFault(request, timeout=patience_seconds)

    def release(
        self, name: str, count: int | None = None, *, code: str | None = None, message: str | None = None
    ) -> int:
        """Let go of the oldest `count` held calls, or all, and say how many.

        A code or a message fails them. The code `OK` spares them the fault's own error.
        """
        request = pb.ReleaseFaultRequest(name=name, count=count, code=code, message=message)
        with explained(self._connection.path):
            return self._stub.ReleaseFault(request, timeout=self._seconds).released

    def delete(self, name: str) -> pb.Fault:
        """What it delays or holds goes on untouched. Returns its last state."""
        with explained(self._connection.path):
            return self._stub.DeleteFault(pb.DeleteFaultRequest(name=name), timeout=self._seconds)

    def reset(self) -> builtins.list[pb.Fault]:
        """Delete every fault, those from policy files too. Returns their last states."""
        with explained(self._connection.path):
            return list(self._stub.ResetFaults(pb.ResetFaultsRequest(), timeout=self._seconds).faults)
