import pytest

from criproxy.core.subject import Pod
from criproxy.kube import client
from criproxy.kube.notices import WatchDown, WatchUp
from tests.kube.apiserver import pod_json
from tests.waiting import until

WEB = Pod("default", "web", "uid-web")


@pytest.fixture
async def link(start_link, server):
    server.put("pods", pod_json("web"))
    link = start_link()
    await until(lambda: link.report().facts["watchingPods"])
    return link


async def cut_off(server, link):
    server.answer = lambda request: (503, {"message": "restarting"})
    server.end_watches()
    await until(lambda: "can't watch this node's pods: 503 restarting;" in str(link.report().warnings))


async def test_only_this_nodes_pods_are_followed_and_changes_arrive(link, server):
    awkward = {"labels": {"v": "2"}, "annotations": {"note": "line\u2028ends\u0085inside"}}
    server.put("pods", pod_json("web", metadata=awkward))
    await until(lambda: link.pods.facts(WEB).labels == {"v": "2"})
    server.delete("pods", "web")
    await until(lambda: link.pods.is_deleted(WEB))
    assert {request.query["fieldSelector"] for request in server.reads()} == {"spec.nodeName=n1"}


async def test_an_outage_deletes_nothing_and_the_watch_resumes_without_a_list(link, server, notices):
    await cut_off(server, link)
    server.delete("pods", "web")
    before = len(server.reads())
    await until(lambda: len(server.reads()) > before + 2)
    assert not link.pods.is_deleted(WEB)
    server.answer = lambda request: None
    await until(lambda: link.pods.is_deleted(WEB))
    await until(lambda: not link.report().warnings)
    told = [type(each) for each in notices.of(WatchDown | WatchUp) if each.resource == "pods"]
    assert (len(server.lists()), told) == (1, [WatchUp, WatchDown, WatchUp])


async def test_a_bookmark_moves_the_place_to_resume_from(link, server):
    server.tell("pods", {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "77"}}})
    server.end_watches()
    await until(lambda: server.reads()[-1].query["resourceVersion"] == "77")


async def test_after_a_compaction_a_list_no_older_than_what_was_seen_tells_of_deletions(link, server):
    await cut_off(server, link)
    server.delete("pods", "web")
    server.compacted = 2
    server.answer = lambda request: None
    await until(lambda: link.pods.is_deleted(WEB))
    query = server.lists()[-1].query
    assert (query["resourceVersion"], query["resourceVersionMatch"]) == ("1", "NotOlderThan")


async def test_a_server_that_has_gone_back_in_time_is_asked_for_its_newest_list(link, server):
    server.answer = lambda request: "resourceVersion" in request.query and (504, {"message": "Too large"})
    server.end_watches()
    await until(lambda: "resourceVersion" not in server.lists()[-1].query)
    assert not link.pods.is_deleted(WEB)


@pytest.mark.parametrize(
    "body", [b"<html>", b"{}", b'{"metadata": {"resourceVersion": "9"}, "items": [{}', b"\xff"]
)
async def test_a_list_that_makes_no_sense_deletes_nothing(link, server, body):
    server.answer = lambda request: (410, {}) if "watch" in request.query else (200, body)
    server.end_watches()
    await until(lambda: not link.report().facts["watchingPods"])
    assert "doesn't answer like an API server" in link.report().warnings[0]
    assert not link.pods.is_deleted(WEB)


async def test_a_silent_watch_is_given_up(link, server, notices, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(client, "REQUEST_SECONDS", 0.05)
    server.end_watches()
    down = await until(lambda: notices.of(WatchDown))
    assert down[0].problem == f"{server.url} didn't answer in time"
