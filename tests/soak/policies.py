"""The policies and faults that the run chooses from. Sizes are scaled down to suit its small images."""

import yaml

from tests.real.harness import REGISTRY

KEPT = [f"{REGISTRY}/kept-{number}:1" for number in range(3)]


def document(kind, name, **spec):
    return {"apiVersion": "criproxy/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def _pulls(**spec):
    usual = {"largeAbove": "2Mi", "progress": {"interval": "1s", "podCondition": True}}
    return document("PullPolicy", "default", **(usual | spec))


def _resize(name, expression, **spec):
    return document("ResizePolicy", name, validations=[{"expression": expression}], **spec)


def _prepull(*images, **spec):
    return document("Prepull", "ahead", images=list(images), **spec)


def _file(*documents):
    return yaml.safe_dump_all(documents)


#: Every pod can converge under this one.
LENIENT = _file(_pulls(), _resize("roomy", 'new.memoryLimit <= quantity("1Gi")'))

GOOD = {
    "lenient": LENIENT,
    "serial": _file(_pulls(maxParallel=1), _resize("memory", 'new.memoryLimit <= quantity("64Mi")')),
    "one large": _file(
        _pulls(maxParallel=3, maxParallelLarge=1, priorities=[{"match": {"pods": ["*7"]}, "priority": 9}]),
        _resize("cpu", "new.cpuLimit <= old.cpuLimit", match={"selector": {"matchLabels": {"tier": "a"}}}),
        _resize("usage", "new.memoryLimit >= usage.memory * 1.2", failurePolicy="Ignore"),
    ),
    "impatient": _file(
        _pulls(maxParallel=2, stallTimeout="4s", queueTimeout="10s", preempt=False),
        _resize("never-shrink", "new.memoryLimit >= old.memoryLimit"),
        _resize("audit", "false", mode="Audit"),
    ),
    "pods": _file(_pulls(), _resize("pod", 'new.memoryLimit <= quantity("96Mi")', scope="Pod")),
    "a pool": _file(
        _prepull(*KEPT, keep=True, nodeSelector={"matchLabels": {"pool": "a"}}),
        _resize("frozen", "false", nodeSelector={"matchLabels": {"pool": "b"}}),
    ),
    "a hopeless Prepull": _file(_pulls(maxParallel=2), _prepull(KEPT[0], f"{REGISTRY}/absent:1")),
    "small images": _file(_pulls(maxImageSize="5Mi", prefetch=False)),
    "no conditions": _file(_pulls(progress={})),
}

BROKEN = {
    "not YAML": "kind: [PullPolicy\n",
    "cut short": LENIENT[:-20] + '"',
    "unknown field": _file(_pulls(maxParalel=2)),
    "bad CEL": _file(_resize("typo", "new.memoryLimt <")),
    "two PullPolicies": _file(_pulls(), _pulls()),
}


def _fault(methods, **spec):
    return document("Fault", "chaos", match={"methods": methods}, **spec)


_ERROR = {"code": "Unavailable"}

#: None of these gives the kubelet a reason to restart a container that runs.
FAULTS = {
    "slow calls": _fault(["*"], delay="50ms", jitter="300ms"),
    "pulls fail": _fault(["PullImage"], times=2, error=_ERROR),
    "pull replies are lost": _fault(["PullImage"], when="After", times=1, error=_ERROR),
    "pulls are held": _fault(["PullImage"], hold=True),
    "resizes fail": _fault(["UpdateContainerResources"], times=2, error=_ERROR),
    "resize replies are lost": _fault(["UpdateContainerResources"], when="After", times=1, error=_ERROR),
    "sandbox replies are lost": _fault(["RunPodSandbox"], when="After", times=1, error=_ERROR),
    "lists fail": _fault(["ListContainers"], probability=0.3, seed=1, error=_ERROR),
    "slow events": _fault(["GetContainerEvents"], delay="20ms", stream={"action": "Delay"}),
}
