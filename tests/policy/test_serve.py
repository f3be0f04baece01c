"""Reloading, as the operator of a real daemon meets it."""

import os
import signal

import pytest

from criproxy.client import Client
from tests.policy.samples import loaded, pull, resize
from tests.waiting import wait_for

BAD = pull("largeAbove: 4GB")


def digests(daemon):
    return [line["digest"] for line in daemon.logs("policies.loaded")]


def test_edits_and_sighup_reload_and_a_restart_survives_a_bad_file(runtime, start_daemon):
    first, second = (loaded(pull(f"maxParallel: {cap}")).digest for cap in (3, 4))
    daemon = start_daemon(runtime.endpoint, policies=pull("maxParallel: 3"))
    os.kill(daemon.pid, signal.SIGHUP)
    wait_for(lambda: digests(daemon) == [first, first])

    daemon.write_policy(pull("maxParallel: 4"))
    wait_for(lambda: digests(daemon)[-1] == second)

    daemon.write_policy(BAD)
    (rejected,) = wait_for(lambda: daemon.logs("policies.rejected"))
    assert "policy.yaml:5: spec.largeAbove" in rejected["error"]

    daemon.restart()
    wait_for(lambda: digests(daemon) == [first, first, second, second])
    (warning,) = wait_for(lambda: daemon.logs("policies.last_good_used"))
    assert warning["level"] == "error"
    assert "write 4Gi" in warning["error"]


def test_with_no_last_good_set_a_bad_file_stops_the_start(runtime, start_daemon):
    with pytest.raises(RuntimeError, match=r"policy\.yaml:5: spec\.largeAbove.*write 4Gi"):
        start_daemon(runtime.endpoint, policies=BAD)


def test_a_warning_shows_in_the_status_and_the_log(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, policies=resize(more="match:\n    namespaces:"))
    with Client(daemon.admin_socket) as client:
        (warning,) = client.status().warnings
    assert "policy.yaml:7: spec.match.namespaces: is empty" in warning
    assert [line["message"] for line in wait_for(lambda: daemon.logs("policies.warning"))] == [warning]
