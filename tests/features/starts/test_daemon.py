"""The command, the client, the metrics and the traces of a real daemon."""

import json
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from criproxy.client import AdminError
from criproxy.core.text import inert
from criproxy.features.starts.traces import Traces, is_asked_for
from criproxy.testing import FakeKubelet
from tests.scraping import metric


def test_explain_shows_a_start_after_its_deletion_and_a_kill(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint)
    runtime.define_image("model:7", [2**20])
    runtime.set_link_rate(2**21)
    with FakeKubelet(daemon.endpoint) as kubelet:
        kubelet.remove_pod(kubelet.run_pod("web", namespace="shop", image="model:7"))
        kubelet.run_pod("web", namespace="test", image="model:7")
    assert metric(daemon, "criproxy_start_phase_seconds_count", phase="download") == 1
    before = daemon.client.starts.explain("shop/web")
    daemon.kill()
    assert daemon.start().client.starts.explain("web", namespace="shop") == before

    found = json.loads(cli("explain", "shop/web", "-o", "json", daemon=daemon).stdout)
    assert (found["pod"], found["since"], found["until"]) == ("web", "sandbox", "started")
    assert sum(phase["seconds"] for phase in found["phases"]) == pytest.approx(found["totalSeconds"])
    drawn = cli("explain", "shop/web", daemon=daemon).stdout
    assert "to its last container's start.\nThe API server didn't show" in drawn
    assert drawn.endswith(f"\n{before.summary}\n")
    assert "downloading model:7 (1 MiB at " in before.summary
    assert "shop/web" in cli("explain", daemon=daemon).stdout
    assert [each.namespace for each in daemon.client.starts.slowest(pod="test/*")] == ["test"]

    for pod, code, words in (
        ("web", "InvalidArgument", "fits several pods: test/web, shop/web"),
        ("db", "NotFound", "no start of 'db' is kept"),
        ("a/b/c", "InvalidArgument", "is no pod"),
        ("", "InvalidArgument", "name a pod"),
    ):
        with pytest.raises(AdminError, match=words) as raised:
            daemon.client.starts.explain(pod)
        assert raised.value.code == code


@contextmanager
def receiver(protocol):
    """An OTLP receiver on loopback, from OpenTelemetry's own definitions. Yields its port and requests."""
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    requests = queue.Queue()

    class Grpc(service.TraceServiceServicer):
        def Export(self, request, context):
            requests.put(request)
            return otlp.ExportTraceServiceResponse()

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            self.send_response_only(200)
            self.end_headers()
            requests.put(otlp.ExportTraceServiceRequest.FromString(body))

    if protocol == "grpc":
        service.add_TraceServiceServicer_to_server(Grpc(), server := grpc.server(ThreadPoolExecutor(1)))
        port, stop = server.add_insecure_port("127.0.0.1:0"), lambda: server.stop(0)
        server.start()
    else:
        server = HTTPServer(("127.0.0.1", 0), Http)
        port, stop = server.server_port, lambda: (server.shutdown(), server.server_close())
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
    try:
        yield port, requests
    finally:
        stop()


@pytest.mark.parametrize("protocol", ["", "grpc"])
def test_a_receiver_gets_each_start_as_a_trace(runtime, start_daemon, monkeypatch, protocol):
    with receiver(protocol) as (port, requests):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.cluster.name=test")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        daemon = start_daemon(runtime.endpoint)
        with FakeKubelet(daemon.endpoint) as kubelet:
            kubelet.remove_pod(kubelet.run_pod("web"))
        spans = []
        while not spans or spans[-1].parent_span_id:
            (batch,) = requests.get(timeout=60).resource_spans
            spans += batch.scope_spans[0].spans
    resource = {each.key: each.value.string_value for each in batch.resource.attributes}
    assert (resource["service.name"], resource["k8s.cluster.name"]) == ("criproxy", "test")
    *phases, root = spans
    start = daemon.client.starts.explain("web")
    assert ("k8s.pod.name", "web") in [(each.key, each.value.string_value) for each in root.attributes]
    assert {(each.trace_id, each.parent_span_id) for each in phases} == {(root.trace_id, root.span_id)}
    assert [(each.name, (each.end_time_unix_nano - each.start_time_unix_nano) / 1e9) for each in spans] == [
        *((each.name, each.seconds) for each in start.timeline),
        ("pod start", start.total_seconds),
    ]


def test_odd_text_stays_text_and_a_silent_collector_holds_nothing_up(runtime, start_daemon, cli, monkeypatch):
    pytest.importorskip("opentelemetry.sdk")
    odd = "a\x1b[2J\n\u202e[/b]{0}"
    with socket.create_server(("127.0.0.1", 0)) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.getsockname()[1]}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        daemon = start_daemon(runtime.endpoint)
        runtime.define_image(odd, [1])
        with FakeKubelet(daemon.endpoint) as kubelet:
            kubelet.remove_pod(kubelet.run_pod(f"default/{odd}", image=odd, annotations={"key": "hunter2"}))
            collector.settimeout(60)
            with collector.accept()[0]:
                kubelet.run_pod("later")
                shown = cli("explain", "a*", daemon=daemon).stdout + cli("explain", daemon=daemon).stdout
                assert daemon.stop() == 0
    assert shown.replace("\n", "").isprintable()
    assert shown.count("default/" + inert(odd)) == 2
    (stored,) = daemon.admin_socket.parent.rglob("starts.db")
    assert (b"later" in stored.read_bytes(), b"hunter2" in stored.read_bytes()) == (True, False)


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({"SERVICE_NAME": "x", "EXPORTER_OTLP_ENDPOINT": " "}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, True),
        ({"TRACES_EXPORTER": "console, OTLP"}, True),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, False),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "True"}, False),
    ],
)
def test_which_variables_ask_for_traces(variables, is_on):
    assert is_asked_for({f"OTEL_{name}": value for name, value in variables.items()}) == is_on


@pytest.mark.parametrize(
    ("protocol", "cure"), [("grpc", "criproxy[otel]"), ("json", "http/protobuf or grpc")]
)
async def test_traces_that_cannot_be_sent_say_why(monkeypatch, protocol, cure):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    await (traces := Traces("node")).run()
    assert cure in traces.problem


def test_its_libraries_are_loaded_only_when_they_are_needed():
    code = (
        "import sys, criproxy.features.starts.service, criproxy.features.starts.metrics; print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"opentelemetry", "sqlite3", "msgspec"} & set(loaded.split())
