"""Canaries go through every feature, and the runtime quotes them back in its errors."""

import base64

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet, FakePod
from tests.real.harness import find_program
from tests.scraping import get
from tests.security import surfaces
from tests.security.rig import all_features
from tests.security.surfaces import canary
from tests.waiting import wait_for

NAMES = "password auth identity registry env argument exec annotation signature userinfo bearer header"
SECRET = {name: canary(name) for name in NAMES.split()}
#: They are only in errors, or in a call that is refused on the way.
NEVER_ARRIVE = ("signature", "userinfo", "bearer", "exec")
AUTH = cri.AuthConfig(
    username="robot",
    password=SECRET["password"],
    auth=base64.b64encode(f"robot:{SECRET['auth']}".encode()).decode(),
    identity_token=SECRET["identity"],
    registry_token=SECRET["registry"],
)
URL = f"https://robot:{SECRET['userinfo']}@cdn.example/blob?X-Amz-Signature={SECRET['signature']}&Expires=1"
PULL_ERRORS = {
    "signed": f'failed to copy: httpReadSeeker: failed open: Get "{URL}": dial tcp: i/o timeout',
    "limited": f"unexpected status from GET request to {URL}: 429 Too Many Requests",
    "bearer": f"401 Unauthorized: sent Authorization: Bearer {SECRET['bearer']}",
    # containerd's words for an `auth` without a colon.
    "decoded": f'failed to resolve reference: invalid decoded auth: "{SECRET["auth"]}"',
    "echo": f"the registry refused {AUTH}",
    "basic": "bad login " + base64.b64encode(f"robot:{SECRET['password']}".encode()).decode(),
}
ECHO = (
    f"exec: {SECRET['argument']} {SECRET['exec']}: not found in TOKEN={SECRET['env']} {SECRET['annotation']}"
)


def field(number, data):
    """A short field that our own definitions leave out."""
    return bytes([number << 3 | 2, len(data)]) + data


def pull_request(image, pod):
    return cri.PullImageRequest(image=cri.ImageSpec(image=image), auth=AUTH, sandbox_config=pod.config)


def create_request(pod, name):
    config = cri.ContainerConfig(
        metadata=cri.ContainerMetadata(name=name),
        image=cri.ImageSpec(image="registry.example/app:1"),
        command=["login", SECRET["argument"]],
        args=[f"--token={SECRET['argument']}"],
        annotations={"note": SECRET["annotation"]},
        linux={"resources": {"memory_limit_in_bytes": 2**28}},
    )
    config.MergeFromString(field(6, field(1, b"TOKEN") + field(2, SECRET["env"].encode())))
    return cri.CreateContainerRequest(pod_sandbox_id=pod.sandbox_id, config=config, sandbox_config=pod.config)


def error_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.details()


def live_a_life(kubelet, runtime, meddler):
    """Each call fails once with an error that quotes secrets, which the kubelet must get whole."""
    pod = FakePod.named("web", annotations={"last-applied-configuration": SECRET["annotation"]})

    def fails(method, request):
        meddler.refuse = lambda path, _: path.endswith(f"/{method}") and ECHO
        assert error_of(kubelet.call, method, request) == ECHO
        meddler.refuse = lambda *_: None

    def fails_then_works(method, request):
        fails(method, request)
        return kubelet.call(method, request)

    pod.sandbox_id = fails_then_works(
        "RunPodSandbox", cri.RunPodSandboxRequest(config=pod.config)
    ).pod_sandbox_id
    for name, text in PULL_ERRORS.items():
        runtime.define_image(image := f"{name}.example/app:1", error=text)
        assert error_of(kubelet.call, "PullImage", pull_request(image, pod)) == text
    kubelet.call("PullImage", pull_request("registry.example/app:1", pod))
    container_id = fails_then_works("CreateContainer", create_request(pod, "app")).container_id
    fails_then_works("StartContainer", cri.StartContainerRequest(container_id=container_id))
    fails("ExecSync", cri.ExecSyncRequest(container_id=container_id, cmd=["echo", SECRET["exec"]]))
    resize = cri.UpdateContainerResourcesRequest(
        container_id=container_id, linux={"memory_limit_in_bytes": 2**29}
    )
    fails_then_works("UpdateContainerResources", resize)
    assert "too much for web" in error_of(kubelet.resize, container_id, memory_limit=2**31)

    # What the proxy asks for itself fails too, with errors that no caller ever sees.
    meddler.refuse = lambda path, _: path.endswith(("Stats", "Status", "/Create")) and f"can't reach {URL}"
    error_of(kubelet.resize, container_id, memory_limit=2**28)
    kubelet.call("PullImage", pull_request("registry.example/unleased:1", pod))
    meddler.refuse = lambda *_: None
    fails_then_works("StopContainer", cri.StopContainerRequest(container_id=container_id))
    return pod


@pytest.mark.parametrize("log_format", ["json", "console"])
def test_secrets_pass_through_and_stay_nowhere(runtime, meddler, start_daemon, log_format):
    flags = "--enable-faults", "--log-level=debug", f"--log-format={log_format}"
    daemon = start_daemon(meddler.path, *flags, policies=all_features())
    with (
        FakeKubelet(daemon.endpoint) as kubelet,
        kubelet.events(),
        grpc.insecure_channel(daemon.endpoint) as channel,
    ):
        wait_for(lambda: runtime.event_subscribers, "the subscription")
        runtime.define_image("slow.example/app:1", resolve_seconds=600)
        unfinished = channel.unary_unary("/runtime.v1.ImageService/PullImage").future(
            pull_request("slow.example/app:1", FakePod.named("slow")).SerializeToString(),
            metadata=[("authorization", SECRET["header"])],
        )
        wait_for(lambda: runtime.pulls_in_flight, "the pull")
        live_a_life(kubelet, runtime, meddler)

        assert runtime.leases
        shown = {"leases": str(runtime.leases), "metrics": get(daemon, "/metrics")[1]}
        shown |= surfaces.command_outputs(daemon)
        shown |= surfaces.command_outputs(
            daemon, [f"pulls cancel {daemon.client.pulls.list()[0].id}"], ["json"]
        )
        shown |= surfaces.admin_replies(daemon)
        assert unfinished.exception(60)
    daemon.stop()
    shown |= surfaces.files(daemon)

    assert surfaces.leaks(SECRET.values(), shown) == {}
    # The search did cover the errors, which are still of use, and the runtime did get the secrets.
    for place in ("criproxy.log", "pulls --all -o table", "ListPulls"):
        assert "cdn.example/blob" in shown[place]
    assert "feature.crashed" not in shown["criproxy.log"]
    sent = str([(call.request, call.metadata) for call in runtime.calls()])
    arrived = {secret for _, secret in surfaces.leaks(SECRET.values(), {"runtime": sent})}
    assert set(SECRET.values()) - arrived == {SECRET[name] for name in NEVER_ARRIVE}


def test_pulling_ahead_shows_no_signed_url(runtime, start_daemon, cli):
    runtime.define_image("signed.example/app:1", error=PULL_ERRORS["signed"])
    result = cli("pull", "signed.example/app:1", daemon=start_daemon(runtime.endpoint), code=1)
    assert "cdn.example/blob" in result.stderr
    assert surfaces.leaks(SECRET.values(), {"out": result.stdout, "err": result.stderr}) == {}


@pytest.mark.skipif(not find_program("promtool"), reason="needs promtool")
def test_every_metric_passes_promtool(runtime, meddler, start_daemon):
    daemon = start_daemon(meddler.path, "--enable-faults", policies=all_features())
    with FakeKubelet(daemon.endpoint) as kubelet, kubelet.events():
        live_a_life(kubelet, runtime, meddler)
        page = get(daemon, "/metrics")[1]
    assert "criproxy_pulls_total{" in page
    assert surfaces.promtool_complaints(page) == ""
