"""`criproxy pull` gets a private image exactly where the real kubelet beside it does."""

import json
import signal
import sys
from base64 import b64encode
from itertools import count

import pytest

from tests.features.pulls.docker_configs import CONFIGS, filled
from tests.features.pulls.support import policy, prepull
from tests.real.harness import PASSWORD, PRIVATE_REGISTRY, USERNAME, ApiError
from tests.real.harness.tap import Tap
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("the credentials are the same for each runtime")

ENTRIES = {PRIVATE_REGISTRY: {"username": USERNAME, "password": PASSWORD}}
CONFIG, OLD_FORM = json.dumps({"auths": ENTRIES}), json.dumps(ENTRIES)
#: It needs a variable of the kubelet's, and a file in the kubelet's working folder.
PROVIDER = f"""#!{sys.executable}
import json, os, sys
request = json.loads(input())
password = open(os.environ["PASSWORD_FILE"]).read()
auth = {{request["image"]: {{"username": "{USERNAME}", "password": password}}}}
reply = {{"kind": "CredentialProviderResponse", "cacheKeyType": "Image", "auth": auth}}
print(json.dumps(reply | {{"apiVersion": request["apiVersion"]}}))
"""
_numbers = count()


@pytest.fixture(scope="module")
def proxy(node):
    return node.start_proxy(kube=True)


@pytest.fixture
def place(node):
    for name in ("home/.docker", "cwd"):
        (node.dir / name).mkdir(parents=True, exist_ok=True)
    return node.dir


@pytest.fixture
def write(node, place):
    """Files that last for one test. A relative name is in the node's folder."""
    written = []

    def write(name, content):
        written.append(path := node.path(place / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o700)
        return place / name

    yield write
    for path in written:
        path.unlink(missing_ok=True)


@pytest.fixture
def start_kubelet(node, proxy, place, monkeypatch):
    """It has an environment and a working folder that the proxy lacks. It reads its files once."""
    spawn = node.spawn
    own = ["env", f"--chdir={place}/cwd", f"HOME={place}/home", "PASSWORD_FILE=password"]
    monkeypatch.setattr(node, "spawn", lambda name, argv: spawn(name, own * (name == "kubelet") + argv))
    return lambda *flags, **options: node.start_kubelet(flags=flags, wait=False, **options)


@pytest.fixture
def pull(node, proxy, cli):
    """The error of `criproxy pull`, or None."""

    def pull(repository="app"):
        image = node.push_image(f"{repository}/{next(_numbers)}", [0.01], registry=PRIVATE_REGISTRY)
        result = cli("pull", str(image), daemon=proxy, code=None)
        said = result.stdout + result.stderr
        assert PASSWORD not in said
        return None if str(image) in node.image_names() else said

    return pull


def kubelet_pulls(node, repository="app", spec=None):
    name = f"pod-{next(_numbers)}"
    image = node.push_image(f"{repository}/{name}", [0.01], registry=PRIVATE_REGISTRY)
    node.create_pod(name, image, spec={"hostNetwork": True, **(spec or {})})

    def outcome():
        reasons = {event["reason"] for event in node.pod_events(name)}
        return reasons & {"Pulled", "FailedToRetrieveImagePullSecret"} or reasons & {"Failed"}

    reasons = wait_for(outcome, f"the pull of {name}", 90)
    node.delete_pod(name, wait=False)
    if "FailedToRetrieveImagePullSecret" in reasons:  # it gives its watch of a new Secret only a second
        return kubelet_pulls(node, repository, spec)
    return "Pulled" in reasons


@pytest.mark.parametrize(
    ("files", "is_found"),
    [
        ({"home/.docker/config.json": CONFIG, "/var/lib/kubelet/.dockercfg": "{}"}, True),
        ({"cwd/config.json": CONFIG, "home/.docker/config.json": "{}"}, True),
        ({"/var/lib/kubelet/config.json": "{", "home/.dockercfg": OLD_FORM}, True),
        ({"/var/lib/kubelet/config.json": OLD_FORM, "home/.docker/config.json": CONFIG}, False),
    ],
    ids=["home", "working-folder", "old-form", "first-found"],
)
def test_the_same_file_is_found(node, write, start_kubelet, pull, files, is_found):
    for name, content in files.items():
        write(name, content)
    start_kubelet()
    assert (kubelet_pulls(node), pull() is None) == (is_found, is_found)


def test_json_is_read_alike(node, write, start_kubelet, pull):
    """The kubelet reads a Secret as it reads the file, and afresh for each pod."""
    start_kubelet()
    assert not kubelet_pulls(node)  # it has now looked for a file
    for name, (config, is_usable) in CONFIGS.items():
        write("home/.docker/config.json", data := filled(config, PRIVATE_REGISTRY, USERNAME, PASSWORD))
        secret = {
            "type": "kubernetes.io/dockerconfigjson",
            "data": {".dockerconfigjson": b64encode(data).decode()},
        }
        try:
            node.api.create("/api/v1/namespaces/default/secrets", {"metadata": {"name": name}, **secret})
        except ApiError as error:  # the API server parses it with Go too
            is_used = error.status != 422
        else:
            is_used = kubelet_pulls(node, spec={"imagePullSecrets": [{"name": name}]})
        assert (name, is_used, pull() is None) == (name, is_usable, is_usable)


def providers(write, **extras):
    """One for each repository. Returns the paths of their configuration and their folder."""
    version = "credentialprovider.kubelet.k8s.io/v1"
    listed = [
        {
            "name": name,
            "apiVersion": version,
            "defaultCacheDuration": "0s",
            "matchImages": [f"{PRIVATE_REGISTRY}/{name}"],
        }
        | extra
        for name, extra in extras.items()
    ]
    programs = [write(f"/var/lib/rancher/credentialprovider/bin/{name}", PROVIDER) for name in extras]
    write("cwd/password", PASSWORD)
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": listed,
    }
    return write("/var/lib/rancher/credentialprovider/config.yaml", json.dumps(config)), programs[0].parent


def test_providers_run_as_the_kubelet_runs_them_and_after_a_stale_file(node, write, start_kubelet, pull):
    token = {"serviceAccountTokenAudience": "registry", "cacheType": "Token"}
    config, programs = providers(
        write,
        plain={},
        optional={"tokenAttributes": token | {"requireServiceAccount": False}},
        required={"tokenAttributes": token | {"requireServiceAccount": True}},
        broken={"env": [{"name": "PASSWORD_FILE", "value": "absent"}]},
    )
    spoilt = write("cwd/config.json", "{")
    write("home/.docker/config.json", CONFIG.replace(PASSWORD, "stale"))
    start_kubelet(
        f"--image-credential-provider-config={config}", f"--image-credential-provider-bin-dir={programs}"
    )
    for name in ("plain", "optional"):
        assert (kubelet_pulls(node, name), pull(name)) == (True, None)
    for name, cause in [("required", "needs the token"), ("broken", "exited with status 1")]:
        assert not kubelet_pulls(node, name)
        error = pull(name)
        assert f"the credential provider {name}: it {cause}" in error
        assert f"can't use {spoilt}: it isn't JSON" in error


def test_credentials_are_tried_in_the_same_order(node, write, start_kubelet):
    def entries(source, *paths):
        return {PRIVATE_REGISTRY + path: {"username": source + path, "password": "wrong"} for path in paths}

    secrets = {
        "one": ("dockerconfigjson", {"auths": entries("one", "", "/a")}),
        "two": ("dockercfg", entries("two", "/", "/all")),
    }
    for name, (kind, config) in secrets.items():
        secret = {"type": f"kubernetes.io/{kind}", "stringData": {f".{kind}": json.dumps(config)}}
        node.api.create("/api/v1/namespaces/default/secrets", {"metadata": {"name": name}, **secret})
    write("home/.docker/config.json", json.dumps({"auths": entries("file", "", "/all")}))
    config, programs = providers(write, all={})
    write("cwd/password", "wrong")
    expected = ["two/all", "one/a", "one", "two/", "file/all", "file", USERNAME]
    images = [
        str(node.push_image(f"all/{name}", [0.01], registry=PRIVATE_REGISTRY)) for name in ("pod", "prepull")
    ]

    def tried(image):
        names = [each.auth.username for each in tap.pulls if each.image.image == image]
        return names[: len(expected)] if USERNAME in names else None

    with Tap(node) as tap:
        flags = (
            f"--image-credential-provider-config={config}",
            f"--image-credential-provider-bin-dir={programs}",
        )
        other = node.start_proxy(
            f"--runtime-endpoint={tap.endpoint}", policies=policy(prefetch=False), kube=True
        )
        start_kubelet(*flags, image_endpoint=other.endpoint)
        node.create_pod("order", images[0], spec={"imagePullSecrets": [{"name": name} for name in secrets]})
        assert wait_for(lambda: tried(images[0]), "the kubelet's pulls", 90) == expected
        wait_for(lambda: other.client.status().features["kube"]["watchingPods"])
        other.write_policy(prepull(images[1], pullSecrets=[f"default/{name}" for name in secrets]))
        assert wait_for(lambda: tried(images[1]), "the Prepull's pulls", 90) == expected
        other.stop()
        node.stop_kubelet()


def test_a_stand_in_for_k3s_has_its_providers_run(node, place, write, pull):
    node.stop_kubelet()
    providers(write, cloud={})
    write("cwd/server", "echo >started; while sleep 0.1; do :; done")
    (place / "k3s").symlink_to("/bin/sh")
    k3s = node.spawn(
        "k3s", ["env", f"--chdir={place}/cwd", "PASSWORD_FILE=password", place / "k3s", "server"]
    )
    try:
        wait_for((place / "cwd/started").exists)
        assert pull("cloud") is None
    finally:
        k3s.stop(signal.SIGKILL)
