"""`reply`: what it accepts, and what the caller then gets."""

import asyncio
import time

import pytest

from criproxy.admin.v1 import faults_pb2 as pb
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.faults import replies
from criproxy.policy.load import PolicyError
from criproxy.relay.call import Call, CallError, Code, Reply
from criproxy.testing import FakeKubelet
from tests.features.faults.documents import document, fault, text
from tests.features.node import Node
from tests.waiting import until

#: Field 999, which no message has.
UNKNOWN = b"\xba\x3e\x03new"
WEB = {"pods": ["default/web"]}


@pytest.fixture
async def node():
    async with Node("faults") as node:
        yield node
    assert node.crashes == []


def arm(node, *methods, name="lie", **spec):
    return node.features["faults"].injector.apply([fault(name, *methods, **spec)])[0]


async def ask(node, method, any_id=None):
    body = await node.call(method, any_id and cri.IdRequest(id=any_id))
    return getattr(cri, f"{method}Response").FromString(body)


async def changed(node, method, body, request=b""):
    """What the caller gets if the runtime answers with `body`."""

    async def answer(call):
        return Reply(body)

    return (await node.features["faults"].unary(Call(METHODS[method], request), answer)).body


async def listed(node):
    return {each.id: each.state for each in (await ask(node, "ListContainers")).containers}


def container(pod, **fields):
    labels = {"io.kubernetes.pod.name": pod, "io.kubernetes.pod.namespace": "default"}
    return cri.Container(labels=labels, **fields).SerializeToString()


@pytest.mark.parametrize(
    ("methods", "reply", "words"),
    [
        ("ContainerStatus", {"set": {"status.exitCod": 1}}, "did you mean status.exitCode?"),
        ("ContainerStatus", {"set": {"statsu.exitCode": 1}}, "did you mean status?"),
        ("ContainerStatus", {"set": {"exitcdoe": 1}}, "did you mean status.exitCode?"),
        ("ContainerStatus", {"set": {"status.zzz": 1}}, "use one of id, metadata"),
        ("ContainerStatus", {"set": {"state": "EXITED"}}, "did you mean CONTAINER_EXITED?"),
        ("ContainerStatus", {"set": {"state": "CONTAINER_EXITD"}}, "did you mean CONTAINER_EXITED?"),
        ("ContainerStatus", {"set": {"state": 9}}, "use one of CONTAINER_CREATED"),
        ("ContainerStatus", {"set": {"exitCode": "many"}}, "a whole number"),
        ("ContainerStatus", {"set": {"exitCode": 1.5}}, "a whole number"),
        ("ContainerStatus", {"set": {"exitCode": True}}, "a whole number"),
        ("ContainerStatus", {"set": {"exitCode": "now"}}, "a whole number"),
        ("ContainerStatus", {"set": {"exitCode": 2**31}}, "to 2147483647"),
        ("ContainerStatus", {"set": {"exitCode": [1]}}, "one value"),
        ("ContainerStatus", {"set": {"exitCode.value": 1}}, "no fields inside exitCode"),
        ("ContainerStatus", {"set": {"status": "gone"}}, "such as status.id"),
        ("ContainerStatus", {"set": {"labels": "x"}}, "such as labels.KEY"),
        ("ContainerStatus", {"set": {"": 1}}, "has no field"),
        ("ContainerStatus", {"set": {"reason": "x" * 20_000}}, "16384 characters"),
        ("ContainerStatus", {"set": {f"labels.{n}": "" for n in range(101)}}, "at most 100"),
        ("ContainerStats", {"set": {"workingSetBytes": 1}}, "did you mean stats.memory.workingSetBytes?"),
        ("ContainerStats", {"set": {"memory.workingSetBytes": "8GB"}}, "write 8Gi"),
        ("ContainerStats", {"set": {"memory.workingSetBytes": -1}}, "from 0"),
        ("ContainerStats", {"set": {"cpu.usageNanoCores": "500m"}}, "write it in digits"),
        ("ContainerStats", {"set": {"io.psi.some.avg10": "nan"}}, "like 12.5"),
        ("ContainerStatus", {"set": {"exitCode": 1, "status.exit_code": 2}}, "another value"),
        ("ContainerStatus", {"set": {"finishedAt": "2030-01-31 12:00"}}, "has a time there"),
        ("ContainerStatus", {"set": {"finishedAt": "9999-01-01T00:00:00Z"}}, "has no room"),
        ("ContainerStatus", {"set": {"labels.": "x"}}, "has no field"),
        ("PodSandboxStatus", {"set": {"network.additionalIps": ["::1"]}}, "write [{ip: ...}]"),
        ("PodSandboxStatus", {"set": {"network.additionalIps": [{"ipp": "::1"}]}}, "did you mean ip?"),
        ("Status", {"set": {"conditions": [{}] * 101}}, "at most 100"),
        ("ImageStatus", {"set": {"pinned": "maybe"}}, "true or false"),
        ("ImageStatus", {"set": {"repoTags": "a:1"}}, "write [a, b]"),
        ("ListContainers", {"set": {"status.state": "CONTAINER_EXITED"}}, "did you mean state?"),
        (
            "ContainerStatus ListContainers",
            {"set": {"exitCode": 1}},
            "an item of ListContainers has no field",
        ),
        ("ListContainers ContainerStatus", {"set": {"state": 1, "exitCode": "x"}}, "a whole number"),
        ("ContainerStatus", {"omit": True}, "code: NotFound"),
        ("ContainerStatus", {"omit": False}, "changes nothing"),
        ("ContainerStatus", {"set": {}}, "changes nothing"),
        ("ContainerStatus", {"frieze": True}, "did you mean freeze?"),
        ("ListContainers", {"omit": True, "freeze": True}, "a Fault for each"),
        ("StartContainer", {"freeze": True}, "no field that criproxy knows"),
        ("/acme.v1.Runtime/Freeze", {"freeze": True}, "no field that criproxy knows"),
        ("Stop*", {"freeze": True}, "selects no method"),
        ("GetContainerEvents", {"omit": True}, "use `stream`"),
        ("", {"freeze": True}, "match.methods"),
    ],
)
def test_a_reply_that_cannot_be_made_is_refused_with_the_cure(methods, reply, words):
    with pytest.raises(PolicyError) as caught:
        fault("f", *methods.split(), reply=reply)
    assert words in str(caught.value)


def test_a_reply_goes_with_no_error():
    with pytest.raises(PolicyError, match="can't go with `reply`"):
        fault("f", "Version", reply={"freeze": True}, error={})


@pytest.mark.parametrize(
    ("method", "before", "values", "after"),
    [
        ("ContainerStatus", {}, {"status.exit_code": -1}, {"status": {"exit_code": -1}}),
        (
            "ContainerStatus",
            {},
            {"status": {"reason": 1.10, "state": 2}},
            {"status": {"reason": "1.1", "state": 2}},
        ),
        ("ContainerStatus", {"status": {"exit_code": 1}}, {"exitCode": 0}, {"status": {}}),
        (
            "ContainerStatus",
            {"status": {"labels": {"a": "1", "b": "2"}}},
            {"labels.a": None, "labels.x.io/y": True, "resources.linux": None},
            {"status": {"labels": {"b": "2", "x.io/y": "true"}}},
        ),
        ("PodSandboxStatus", {}, {"network.ip": ""}, {"status": {"network": {}}}),
        (
            "ContainerStats",
            {},
            {"stats.memory.workingSetBytes.value": "5e9", "memory.rssBytes": "1.5Ki"},
            {"stats": {"memory": {"working_set_bytes": {"value": 5 * 10**9}, "rss_bytes": {"value": 1536}}}},
        ),
        (
            "Status",
            {"status": {"conditions": [{"status": True}, {"status": True}]}},
            {"conditions[1].status": False, "conditions.reason": "x", "conditions.7.type": "y"},
            {"status": {"conditions": [{"status": True, "reason": "x"}, {"reason": "x"}]}},
        ),
        (
            "PodSandboxStatus",
            {"status": {"network": {"additional_ips": [{"ip": "::1"}]}, "annotations": {"a": "1"}}},
            {
                "network.additionalIps": [{"ip": "::2"}, {"ip": "::3"}],
                ".status.labels['x.io/y']": "z",
                "annotations": {},
                "createdAt": "1970-01-01T01:00:01.5+01:00",
            },
            {
                "status": {
                    "network": {"additional_ips": [{"ip": "::2"}, {"ip": "::3"}]},
                    "labels": {"x.io/y": "z"},
                    "created_at": 1_500_000_000,
                }
            },
        ),
        (
            "Status",
            {"runtime_handlers": [{"name": "runc"}]},
            {"runtimeHandlers[*].features.userNamespaces": True},
            {"runtime_handlers": [{"name": "runc", "features": {"user_namespaces": True}}]},
        ),
        (
            "ContainerStats",
            {},
            {"memory.psi.full.avg10": 99.5, "stats.memory.psi.full.avg10": "99.5"},
            {"stats": {"memory": {"psi": {"full": {"avg10": 99.5}}}}},
        ),
        ("ImageStatus", {"image": {"id": "a"}}, {"image": None}, {}),
        (
            "ImageStatus",
            {"image": {"repo_tags": ["a"]}},
            {"repoTags": ["b"]},
            {"image": {"repo_tags": ["b"]}},
        ),
        ("ExecSync", {}, {"stdout": "é", "exitCode": 1}, {"stdout": "é".encode(), "exit_code": 1}),
        ("ListImages", {"images": [{}, {}]}, {"images.size": 3}, {"images": [{"size": 3}, {"size": 3}]}),
    ],
)
async def test_set_writes_each_kind_of_field_and_keeps_unknown_ones(node, method, before, values, after):
    kind = getattr(cri, f"{method}Response")
    arm(node, method, reply={"set": values})
    body = await changed(node, method, kind(**before).SerializeToString() + UNKNOWN)
    assert body.endswith(UNKNOWN)
    assert kind.FromString(body.removesuffix(UNKNOWN)) == kind(**after)


async def test_one_fault_lies_in_a_status_and_a_list_about_its_pod_alone(node):
    (_, web), (_, other) = await node.run_pod("web"), await node.run_pod("other")
    values = {"state": "CONTAINER_EXITED", "status.exitCode": 137, "finishedAt": "now"}
    rule, began = (
        arm(node, "ContainerStatus", "ListContainers", match=WEB, reply={"set": values}),
        time.time_ns(),
    )
    status = (await ask(node, "ContainerStatus", web)).status
    assert (status.state, status.exit_code, status.metadata.name) == (cri.CONTAINER_EXITED, 137, "app")
    assert began <= status.finished_at <= time.time_ns()
    assert (await ask(node, "ContainerStatus", other)).status.state == cri.CONTAINER_RUNNING
    assert await listed(node) == {web: cri.CONTAINER_EXITED, other: cri.CONTAINER_RUNNING}
    assert rule.hits == 2


async def test_other_items_keep_their_bytes_and_a_list_without_the_pod_is_no_hit(node):
    odd = UNKNOWN + container("other", id="b")  # no encoder would put the unknown field first
    rule = arm(node, "ListContainers", match=WEB, reply={"set": {"state": 2}})
    body = cri.AnyList(items=[container("web") + UNKNOWN, odd, b"\xff"]).SerializeToString()
    web, *others = cri.AnyList.FromString(await changed(node, "ListContainers", body)).items
    assert (cri.Container.FromString(web).state, UNKNOWN in web, others) == (2, True, [odd, b"\xff"])
    for body in (cri.AnyList(items=[odd]).SerializeToString(), b"", b"\xff"):
        assert await changed(node, "ListContainers", body) == body
    assert rule.hits == 1


@pytest.mark.parametrize(
    "match",
    [
        WEB | {"containers": ["app"]},
        {"selector": {"matchLabels": {"tier": "front"}}},
        {"selector": {"matchExpressions": [{"key": "spare", "operator": "DoesNotExist"}]}},
        {"pods": ["w*"], "images": ["r.example/app:*"]},
    ],
)
async def test_omit_finds_the_items_of_a_pod_that_is_older_than_the_daemon(node, match):
    await node.run_pod("web", {"tier": "front"}, direct=True)
    sandbox, other = await node.run_pod("other", {"spare": "yes"}, direct=True)
    arm(node, "ListContainers", "ListPodSandbox", "List*", match=match, reply={"omit": True})
    assert list(await listed(node)) == [other]
    assert [each.attributes.id for each in (await ask(node, "ListContainerStats")).stats] == [other]
    if "selector" in match:
        assert [each.id for each in (await ask(node, "ListPodSandbox")).items] == [sandbox]


async def test_an_image_is_absent_from_its_status_and_the_list(node):
    await node.run_pod()
    node.runtime._simulator.define_image("nginx:1", present=True)
    arm(node, "ImageStatus", "ListImages", match={"images": ["nginx:*"]}, reply={"omit": True})
    for image, is_present in (("nginx:1", False), ("r.example/app:1", True)):
        assert (
            bool(await node.call("ImageStatus", cri.ImageStatusRequest(image={"image": image}))) == is_present
        )
    assert [each.repo_tags for each in (await ask(node, "ListImages")).images] == [["r.example/app:1"]]


async def test_omit_keeps_the_rest_of_an_images_status_and_an_absent_image_is_no_hit(node):
    rule = arm(node, "ImageStatus", reply={"omit": True})
    assert (await changed(node, "ImageStatus", b""), rule.hits) == (b"", 0)
    assert "really absent" in rule.why_short()
    body = cri.ImageStatusResponse(image={"id": "a"}).SerializeToString() + UNKNOWN
    assert (await changed(node, "ImageStatus", body), rule.hits) == (UNKNOWN, 1)


async def test_an_images_name_matches_calls_that_give_its_id(node):
    requests = []
    for name in ("nginx:1", "other:1"):
        node.runtime._simulator.define_image(name, present=True)
        body = await node.call("ImageStatus", cri.ImageStatusRequest(image={"image": name}))
        requests.append(
            cri.ImageStatusRequest(image={"image": cri.ImageStatusResponse.FromString(body).image.id})
        )
    arm(node, "ImageStatus", match={"images": ["nginx:*"]}, reply={"omit": True})
    arm(node, "RemoveImage", name="stuck", match={"images": ["nginx:*"]}, error={})
    assert [bool(await node.call("ImageStatus", request)) for request in requests] == [False, True]
    await node.call("RemoveImage", requests[1])
    with pytest.raises(CallError, match="injected"):
        await node.call("RemoveImage", requests[0])


def labelled(*keys):
    """A list's request whose selector has its keys in this order, as Go leaves to chance."""
    parts = (cri.ListContainersRequest(filter={"label_selector": {key: ""}}) for key in keys)
    return b"".join(part.SerializeToString() for part in parts)


@pytest.mark.parametrize(
    ("method", "requests"),
    [
        (
            "ContainerStatus",
            [{"container_id": "a"}, {"container_id": "a", "verbose": True}, {"container_id": "b"}],
        ),
        (
            "ImageStatus",
            [
                {"image": {"image": "a", "annotations": {"seen": "1"}}},
                {"image": {"image": "docker.io/library/a:latest"}},
                {"image": {"image": "b"}},
            ],
        ),
        ("ListContainers", [labelled("a", "b"), labelled("b", "a"), labelled("a")]),
    ],
)
async def test_freeze_goes_by_what_is_asked_and_not_by_how(node, method, requests):
    arm(node, method, reply={"freeze": True})
    kind = getattr(cri, f"{method}Request")
    requests = [each if isinstance(each, bytes) else kind(**each).SerializeToString() for each in requests]
    bodies = [
        cri.AnyList(items=[cri.IdRequest(id=mark).SerializeToString()]).SerializeToString() for mark in "123"
    ]
    got = [await changed(node, method, body, request) for body, request in zip(bodies, requests, strict=True)]
    assert got == [bodies[0], bodies[0], bodies[2]]


async def test_freeze_keeps_each_containers_own_status_even_after_its_removal(node):
    ids = [(await node.run_pod(name))[1] for name in ("web-1", "web-2")]
    arm(node, "ContainerStatus", match={"pods": ["web-*"]}, reply={"freeze": True})
    first = [await ask(node, "ContainerStatus", each) for each in ids]
    node.runtime.exit(ids[0], 1)
    await node.call("RemoveContainer", cri.IdRequest(id=ids[1]))
    assert [await ask(node, "ContainerStatus", each) for each in ids] == first
    assert [reply.status.id for reply in first] == ids
    node.runtime.away = True
    with pytest.raises(CallError, match="away"):
        await ask(node, "ContainerStatus", ids[0])
    node.runtime.away = False
    node.features["faults"].injector.delete("lie")
    assert (await ask(node, "ContainerStatus", ids[0])).status.exit_code == 1


async def test_freeze_holds_a_pods_items_still_while_the_rest_of_the_list_moves(node):
    arm(node, "ListContainers", match=WEB, reply={"freeze": True})
    assert await listed(node) == {}
    (sandbox, web), (_, other) = await node.run_pod("web"), await node.run_pod("other")
    await listed(node)
    node.runtime.exit(other, 0)
    await node.call("RemovePodSandbox", cri.IdRequest(id=sandbox))
    assert await listed(node) == {web: cri.CONTAINER_RUNNING, other: cri.CONTAINER_EXITED}


async def test_frozen_replies_are_bounded_in_bytes_and_go_with_their_fault(node, monkeypatch):
    monkeypatch.setattr(replies, "MAX_FROZEN_BYTES", 25_000)
    old, new = (cri.ExecSyncResponse(stdout=mark * 10_000).SerializeToString() for mark in (b"o", b"n"))
    requests = [cri.IdRequest(id=name).SerializeToString() for name in "abc"]
    for _ in range(2):
        arm(node, "ExecSync", reply={"freeze": True})
        assert len(node.features["faults"].report().warnings) == 1
        for request in requests:
            await changed(node, "ExecSync", old, request)
        assert [await changed(node, "ExecSync", new, request) for request in requests] == [old, old, new]
        assert "no room to freeze" in node.features["faults"].report().warnings[1]


async def test_skip_and_times_count_replies_and_a_failed_call_keeps_its_error(node):
    arm(node, "Version", skip=1, times=1, reply={"set": {"runtimeName": "liar"}})
    node.runtime.errors["Version"] = Code.NOT_FOUND
    with pytest.raises(CallError, match="it failed"):
        await ask(node, "Version")
    node.runtime.errors.clear()
    assert [(await ask(node, "Version")).runtime_name == "liar" for _ in range(3)] == [False, True, False]


async def test_a_held_reply_is_changed_when_released_and_true_when_its_fault_goes(node):
    rule = arm(node, "Version", hold=True, reply={"set": {"runtimeName": "liar"}})
    calls = [node.start(ask(node, "Version")) for _ in range(2)]
    await until(lambda: rule.hits == 2)
    await node.admin("ReleaseFault", pb.ReleaseFaultRequest(name="lie", count=1))
    await node.admin("DeleteFault", pb.DeleteFaultRequest(name="lie"))
    assert sorted(reply.runtime_name == "liar" for reply in await asyncio.gather(*calls)) == [False, True]


def test_without_the_flag_the_runtime_tells_the_truth(runtime, start_daemon):
    lie = document("lie", "Version", reply={"set": {"runtimeName": "liar"}})
    daemon = start_daemon(runtime.endpoint, policies=text(lie))
    with FakeKubelet(daemon.endpoint) as kubelet:
        assert kubelet.call("Version").runtime_name != "liar"
