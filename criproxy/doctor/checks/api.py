"""The link to the API server."""

from collections.abc import Iterator

from criproxy.doctor.findings import Finding
from criproxy.doctor.survey import Survey

_NODE_IDENTITY = "use the kubelet's own kubeconfig, and a --node-name that is the node's"


def rights(survey: Survey) -> Iterator[Finding]:
    cluster = survey.cluster
    if survey.setup.kubeconfig is None:
        yield Finding(
            "api-rights",
            "note",
            "there is no link to the API server: no Events, pod conditions or pod priorities",
            "to have them, run `criproxy install --use-kubeconfig`, or serve with --kubeconfig",
        )
    elif cluster is None:
        message = f"{survey.setup.kubeconfig} belongs to another root, so the API server wasn't asked"
        yield Finding("api-rights", "skipped", message, "run this on the node itself, or give a --kubeconfig")
    elif cluster.kubeconfig_problem:
        yield Finding("api-rights", "error", cluster.kubeconfig_problem, f"mend it, or {_NODE_IDENTITY}")
    elif cluster.server_problem:
        message = f"the API server can't be asked: {cluster.server_problem}"
        cure = f"check that {cluster.server} is up, and that the certificate in the kubeconfig is current"
        yield Finding("api-rights", "error", message, cure)
    elif not cluster.missing:
        yield Finding("api-rights", "ok", f"{cluster.server} grants all that the link needs")
    else:
        for purpose in dict.fromkeys(right.purpose for right in cluster.missing):
            lacking = [right for right in cluster.missing if right.purpose == purpose]
            cure = "`kubectl apply -f deploy/rbac.yaml`, with that ConfigMap's namespace and name in it"
            message = f"no right to {' or '.join(map(str, lacking))}, so there are no {purpose}"
            yield Finding("api-rights", "error", message, cure if lacking[0].name else _NODE_IDENTITY)
