"""Each namespace may add only so much memory on this node by resizing.

Run `python budget.py /run/budget.sock`, and name the socket in a ResizePolicy:

    plugin: {endpoint: unix:///run/budget.sock, config: {mebibytes: 1024}}

Any language will do: generate a server from protos/criproxy/plugin/v1/plugin.proto.
"""

import json
import math
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc

from criproxy.plugin.v1 import plugin_pb2 as pb
from criproxy.plugin.v1 import plugin_pb2_grpc


class Budget(plugin_pb2_grpc.ResizePluginServicer):
    def __init__(self) -> None:
        self._spent_mebibytes: dict[str, float] = defaultdict(float)

    def Judge(self, request: pb.JudgeRequest, context: grpc.ServicerContext) -> pb.JudgeResponse:
        resize = request.resize
        if not resize.old.HasField("memory_limit"):
            context.abort(grpc.StatusCode.UNKNOWN, "the old size is unknown")  # failurePolicy decides
        left = json.loads(request.config_json)["mebibytes"] - self._spent_mebibytes[resize.pod.namespace]
        left -= sum(filter(math.isfinite, map(_growth_mebibytes, resize.pending)))  # not yet learnt
        if _growth_mebibytes(resize) <= max(left, 0):
            return pb.JudgeResponse(verdict=pb.JudgeResponse.ACCEPT)
        reason = f"namespace {resize.pod.namespace} has {left:g}Mi of its budget left"
        return pb.JudgeResponse(verdict=pb.JudgeResponse.DECLINE, reason=reason)

    def Learn(self, request: pb.LearnRequest, context: grpc.ServicerContext) -> pb.LearnResponse:
        growth = _growth_mebibytes(request.resize)
        if request.result == pb.LearnRequest.APPLIED and math.isfinite(growth):
            self._spent_mebibytes[request.resize.pod.namespace] += growth
        return pb.LearnResponse()


def _growth_mebibytes(resize: pb.Resize | pb.Change) -> float:
    old, new = resize.old.memory_limit, resize.new.memory_limit
    return 0 if new == old else (new - old) / 2**20


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: budget.py SOCKET_PATH")
    os.umask(0o077)
    server = grpc.server(ThreadPoolExecutor(1))  # one thread, so the totals need no lock
    plugin_pb2_grpc.add_ResizePluginServicer_to_server(Budget(), server)
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
