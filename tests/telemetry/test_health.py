import socket

import grpc
import pytest

from criproxy.testing import FakeKubelet
from tests.scraping import get, metric
from tests.waiting import wait_for


def test_readiness_follows_the_runtime_and_health_does_not(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    assert get(daemon, "/readyz") == get(daemon, "/healthz") == (200, "ok\n")
    wait_for(lambda: metric(daemon, "criproxy_runtime_up") == 1)
    runtime.stop()
    assert (get(daemon, "/readyz")[0], get(daemon, "/healthz")[0]) == (503, 200)
    wait_for(lambda: metric(daemon, "criproxy_runtime_up") == 0)
    assert "doesn't answer" in daemon.client.status().warnings[0]
    runtime.start()
    wait_for(lambda: get(daemon, "/readyz")[0] == 200)


def test_calls_are_counted_by_method_and_code(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    with FakeKubelet(daemon.endpoint) as kubelet:
        kubelet.call("Version")
        with pytest.raises(grpc.RpcError):
            kubelet.start_container("none")
    assert metric(daemon, "criproxy_calls_total", method="Version", code="OK") == 1
    assert metric(daemon, "criproxy_calls_total", method="StartContainer", code="NotFound") == 1
    assert metric(daemon, "criproxy_call_duration_seconds_count") == 2


def test_odd_requests_do_no_harm(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    host, port = daemon.client.status().metrics_address.split(":")
    for request in (b"", b"\xff\r\n\r\n", b"x" * 20_000):
        with socket.create_connection((host, port)) as connection:
            connection.sendall(request)
    assert (get(daemon, "/nothing")[0], get(daemon, "/metrics", "POST")[0]) == (404, 405)
    assert get(daemon, "/healthz?verbose", "HEAD") == (200, "")
    assert daemon.logs("library.message") == []


def test_a_taken_port_does_not_stop_the_proxy(runtime, start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = start_daemon(runtime.endpoint, f"--metrics-address=127.0.0.1:{taken.getsockname()[1]}")
    assert "no metrics or health checks" in daemon.client.status().warnings[0]
