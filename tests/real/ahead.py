"""What the tests of fetching ahead share."""

import json
import sys

from tests.real.harness import BUSYBOX, NODE_NAME, PASSWORD, PRIVATE_REGISTRY, USERNAME
from tests.real.harness.link import REGISTRIES
from tests.waiting import wait_for

GATE_ON = {"featureGates": {"KubeletEnsureSecretPulledImages": True}}
#: In MiB/s. A pull is alive at this rate, and never near its end.
CRAWL = 0.05

PROVIDER = f"""#!{sys.executable}
import json, sys
request = json.load(sys.stdin)
auth = {{request["image"]: {{"username": "{USERNAME}", "password": sys.argv[1]}}}}
reply = {{"kind": "CredentialProviderResponse", "cacheKeyType": "Image", "auth": auth}}
print(json.dumps(reply | {{"apiVersion": request["apiVersion"]}}))
"""


def provider_flags(node, repository):
    """For a kubelet whose credential provider knows the password of one private repository."""
    (folder := node.dir / "providers").mkdir(exist_ok=True)
    (folder / "cloud").write_text(PROVIDER)
    (folder / "cloud").chmod(0o755)
    provider = {
        "name": "cloud",
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": [f"{PRIVATE_REGISTRY}/{repository}"],
        "defaultCacheDuration": "0s",
        "args": [PASSWORD],
    }
    config = {"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig"}
    (path := node.dir / "providers.json").write_text(json.dumps(config | {"providers": [provider]}))
    return [f"--image-credential-provider-config={path}", f"--image-credential-provider-bin-dir={folder}"]


def create_waiting_pod(node, name, *images, spec=None):
    """Its init container runs until `let_start`, so until then the kubelet asks for none of the images."""
    command = ["sh", "-c", "trap 'exit 0' TERM; until [ -e /tmp/go ]; do sleep 0.1; done"]
    init = {"name": "init", "image": BUSYBOX, "command": command}
    containers = [{"name": f"app-{n}", "image": image} for n, image in enumerate(images)]
    node.create_pod(name, containers=containers, spec={"initContainers": [init], **(spec or {})})


def let_start(node, name):
    wait_for(lambda: "running" in node.container_status(name, "init").get("state", {}), "the init container")
    node.kubectl("exec", name, "-c", "init", "--", "touch", "/tmp/go", check=False)  # it may end first


def is_present(node, image):
    return str(image) in node.image_names()


def has_layers(node, image):
    return image.layers[-1].digest in node.ctr("content", "ls", "--quiet")


def ended(proxy, image):
    """The kind and result of each of the image's pulls that has ended."""
    pulls = proxy.client.pulls.list(recent=True)
    return [
        (pull.background, pull.result)
        for pull in pulls
        if pull.image == str(image) and pull.result and pull.id
    ]


def is_fetched(proxy, image):
    return any(kind and result == "success" for kind, result in ended(proxy, image))


def runs(node, name, image):
    """Whether the pod's first container has that very image."""
    return node.container_status(name)["imageID"] == image.by_digest


def prepulled(node):
    conditions = node.api.get(f"/api/v1/nodes/{NODE_NAME}")["status"]["conditions"]
    return next((each for each in conditions if each["type"] == "criproxy/Prepulled"), {})


def know_that_registries_resume(proxy):
    """For a stopped proxy. It then makes no pause to find out, whose moment a test couldn't foresee."""
    document = {"version": 1, "data": {"resume": list(REGISTRIES), "lossyUntil": {}}}
    (proxy.state_dir / "registries.json").write_text(json.dumps(document))


def configure(proxy, text):
    proxy.write_policy(text)
    proxy.client.reload()


def assert_cannot_use(node, name, image):
    node.create_pod(name, image)

    def outcome():
        state = node.container_status(name).get("state", {})
        reason = state.get("waiting", {}).get("reason")
        return "running" if "running" in state else reason != "ContainerCreating" and reason

    assert wait_for(outcome, f"{name} to be refused its image") in ("ErrImagePull", "ImagePullBackOff")
    node.delete_pod(name, wait=False)
