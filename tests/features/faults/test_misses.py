"""A fault that can't fire says so when it is loaded, and one that didn't says why."""

import pytest

from criproxy.client import AdminError
from criproxy.policy.load import Source
from criproxy.testing import FakeKubelet
from tests.features.faults.documents import document, failure, text
from tests.policy.samples import parse
from tests.waiting import wait_for

PODS, IMAGES, CONTAINERS = {"pods": ["web"]}, {"images": ["nginx"]}, {"containers": ["app"]}
DROP, OMIT = {"stream": {"action": "Drop"}}, {"reply": {"omit": True}}


def warnings_of(methods, match, spec):
    return parse(
        [
            Source(
                "f.json",
                text(document("f", *methods.split(), match=match, **spec or {"hold": True})).encode(),
            )
        ]
    ).warnings


def why(faults, name):
    with pytest.raises(AdminError) as caught:
        faults.wait(name, timeout_seconds=0)
    return str(caught.value).partition("timed out after 0s. ")[2]


@pytest.mark.parametrize(
    ("methods", "match", "spec", "words"),
    [
        ("RunPodSandbox", IMAGES, {}, "RunPodSandbox says nothing that `images` could match"),
        ("ImageStatus", PODS, {}, "match ImageStatus by images"),
        ("PullImage RunPodSandbox", IMAGES, {}, "methods[1]"),
        ("PullImage", CONTAINERS, {}, "`containers`"),
        ("RemoveImage", {"selector": {"matchLabels": {"a": "b"}}}, {}, "`selector`"),
        ("Version", {"namespaces": ["*"]}, {}, "`namespaces`"),
        ("*PodSandbox", CONTAINERS, {}, "`containers`"),
        ("/runtime.v1.ImageService/*", CONTAINERS, {}, "`containers`"),
        ("/acme.v1.Runtime/Freeze", PODS, {}, "`pods`"),
        ("ListContainers", PODS, {}, "use `reply`"),
        ("GetContainerEvents", PODS, {}, "use `stream`"),
        ("GetContainerEvents", {}, {"when": "After", "error": {}}, "no last reply"),
        ("Exec", {}, {"delay": "1m", "expiresAfter": "30s", "error": {}}, "expires before any delay ends"),
        ("StreamContainers", PODS, DROP, "`pods`"),
        ("*Container", {}, DROP, "no method that this `stream` suits"),
        ("ListImages", PODS, OMIT, "`pods`"),
        ("ListPodSandbox", CONTAINERS, OMIT, "`containers`"),
        ("ListImages Stop*", {}, OMIT, "no method that this `reply` suits"),
        ("ListImages", {}, OMIT | {"when": "Before"}, "has no effect"),
        ("Version", {}, {"reply": {"freeze": True}, "times": 1}, "none is repeated"),
        ("Version", {}, {"hold": True, "probability": 0}, "never fires"),
        ("/runtime.v1.RuntimeService/PulImage", {}, {}, "did you mean PullImage?"),
        ("PullImage", {"pods": ["Shop/web"]}, {}, "no namespace can have such a name"),
        ("PullImage", {"pods": ["shop/web"], "namespaces": ["prod"]}, {}, "rules out its namespace"),
    ],
)
def test_a_fault_that_can_never_fire_is_warned_of(methods, match, spec, words):
    (warning,) = warnings_of(methods, match, spec)
    assert words in warning


@pytest.mark.parametrize(
    ("methods", "match", "spec"),
    [
        ("", PODS | IMAGES | CONTAINERS, {}),
        ("", PODS, DROP),
        ("*Image", IMAGES | {"pods": ["shop/web"], "namespaces": ["s*"]}, {}),
        ("ListContainers ListContainerStats", PODS | IMAGES | CONTAINERS, OMIT),
        ("/acme.v1.Runtime/* /acme.v1.Runtime/Watch", {}, DROP),
    ],
)
def test_one_that_can_fire_is_not(methods, match, spec):
    assert warnings_of(methods, match, spec) == ()


def test_the_warning_shows_in_check_apply_and_the_log(cli, daemon, folder):
    good, bad = document("good", "Exec", hold=True), document("bad", "ImageStatus", match=PODS, hold=True)
    (path := folder / "f.json").write_text(text(good, bad))
    applied = cli("fault", "apply", "-f", path, daemon=daemon)
    assert applied.stdout == "bad armed\ngood armed\n"
    assert applied.stderr.count("never matches") == 1
    assert applied.stderr in cli("policy", "check", "--strict", path, code=1).stderr
    assert [line["fault"] for line in wait_for(lambda: daemon.logs("fault.warning"))] == ["bad"]


def test_a_timeout_names_the_closest_calls_and_their_keys(arm, faults, kubelet):
    arm("typo", "StartContainer", match={"pods": ["chekout"], "namespaces": ["default"]}, hold=True)
    kubelet.run_pod("checkout", image="a:1")
    kubelet.run_pod("chekout", namespace="shop", image="a:1")
    for name in ("a", "b", "c\x1b[2J", "d"):
        kubelet.run_pod(name, namespace="shop", image="a:1")
    calls = why(faults, "typo").removeprefix("Closest: ").split("; ")
    assert calls[:2] == [
        "StartContainer (pod default/checkout, container app, image a:1) was kept out by pods",
        "StartContainer (pod shop/chekout, container app, image a:1) was kept out by namespaces",
    ]
    assert len(calls) == 3
    assert calls[2].endswith("was kept out by namespaces and pods")


def test_a_timeout_says_that_a_method_was_never_called(arm, faults, kubelet, simulator):
    simulator.define_image("here:1", present=True)
    arm("pull", "PullImage", hold=True)
    arm("any", "*Exec*", hold=True)
    kubelet.run_pod("web", image="here:1")
    assert why(faults, "pull").startswith("PullImage was never called since the fault was armed. The kubelet")
    assert why(faults, "any") == "No such method was called since the fault was armed"


def test_a_timeout_tells_of_a_call_that_ended_before_the_faults_turn(arm, faults, kubelet):
    arm("a", "ListImages", error={})
    arm("b", "ListImages", hold=True)
    failure(kubelet.call, "ListImages")
    assert "matched, but failed" in why(faults, "b")
    assert faults.get("a").misses == ""


def test_a_timeout_names_the_closest_items_and_events(runtime, start_daemon):
    # Not the shared runtime, whose backlog of events would fill the stream at once.
    daemon = start_daemon(runtime.endpoint, "--enable-faults")
    faults = daemon.client.faults
    faults.apply(document("item", "ListContainers", match={"pods": ["lsted"]}, **OMIT))
    faults.apply(document("event", "GetContainerEvents", match={"pods": ["lsted"]}, **DROP))
    with FakeKubelet(daemon.endpoint) as kubelet, kubelet.events():
        wait_for(lambda: "too few messages" in why(faults, "event"))
        kubelet.run_pod("listed")
        wait_for(lambda: "listed" in why(faults, "event"))
        kubelet.call("ListContainers")
    assert why(faults, "item").startswith(
        "Closest: ListContainers (pod default/listed, container app) was kept"
    )
