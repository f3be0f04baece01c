"""kubectl's flags for choosing pods, and the nodes that those pods are on."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click

from criproxy.admin.output import options, seconds_in
from criproxy.core.errors import UserError
from criproxy.core.text import safe, some
from criproxy.kubectl.nodes import Node, find_nodes
from criproxy.kubectl.program import DEFAULT_TIMEOUT_SECONDS, Kubectl, Object

_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}
#: kubectl's flags that say which cluster to ask, and as whom. It is given them as they came.
_LOGIN = {
    "context": "NAME",
    "kubeconfig": "FILE",
    "cluster": "NAME",
    "user": "NAME",
    "server": "URL",
    "certificate-authority": "FILE",
    "token": "TEXT",
    "as": "USER",
    "as-group": "GROUP",
}


@dataclass(frozen=True)
class Selection:
    """With nothing given, it is the whole cluster."""

    kubectl: Kubectl = field(default_factory=Kubectl)
    namespace: str = ""
    all_namespaces: bool = False
    selector: str = ""
    #: `TYPE/NAME`, or a pod's name.
    target: str = ""
    node_names: tuple[str, ...] = ()
    criproxy_namespace: str = ""

    def __post_init__(self) -> None:
        if self.target and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.target):
            raise UserError(f"{safe(self.target, 80)!r} names nothing; write TYPE/NAME, such as deploy/web")
        if self.target and (self.selector or self.all_namespaces):
            raise UserError(f"{self.target} is one object of one namespace; leave out -l and -A")

    @property
    def names_pods(self) -> bool:
        return bool(self.target or self.selector)

    @functools.cached_property
    def pod_namespace(self) -> str:
        """As kubectl has it: the context's, unless one is given. With -A it is empty."""
        return "" if self.all_namespaces else self.namespace or self.kubectl.default_namespace()

    @property
    def where(self) -> str:
        """The flag of kubectl for `pod_namespace`."""
        return f"--namespace={self.pod_namespace}" if self.pod_namespace else "--all-namespaces"

    @functools.cached_property
    def workload(self) -> Object:
        """The object that `target` names."""
        target = self.target if "/" in self.target else f"pod/{self.target}"
        try:
            return self.kubectl.get(self.where, target)[0]
        except UserError as error:
            if "resource type" in str(error):  # the node's commands take NAMESPACE/POD
                raise UserError(f"{error}; write TYPE/NAME, and give the namespace with -n") from None
            raise

    def pods(self) -> list[Object]:
        """The chosen pods as they are now. With no target or selector, all those of `pod_namespace`."""
        if not self.target:
            query = f"--selector={self.selector}"
        elif self.workload["kind"] == "Pod":
            query = f"--field-selector=metadata.name={self.workload['metadata']['name']}"
        else:
            query = f"--selector={_selector_of(self.workload)}"
        pods = self.kubectl.get("pods", self.where, query)
        pods = [pod for pod in pods if not self.target or _belongs(pod, self.workload)]
        return [pod for pod in pods if not self.node_names or node_of(pod) in self.node_names]

    def nodes(self, pods: list[Object] | None = None) -> list[Node]:
        """The nodes of these pods. By default those of a target's or selector's, or of --node, or all."""
        if pods is None and self.names_pods:
            pods = self.pods()
        names = set(self.node_names) or None if pods is None else set(filter(None, map(node_of, pods)))
        return find_nodes(self.kubectl, names, self.criproxy_namespace)

    def occupied_nodes(self) -> list[Node]:
        """As `nodes`, but a namespace alone chooses too: the nodes that have a pod of it now."""
        if not self.names_pods and (self.all_namespaces or not self.namespace):
            return find_nodes(self.kubectl, self.node_names or None, self.criproxy_namespace, _mention)
        if nodes := self.nodes(self.pods()):
            return nodes
        raise UserError("none of those pods is on a node; choose no pods, to act on every node")


def _mention(names: list[str]) -> None:
    click.echo(f"criproxy has no pod on {some(names)}.", err=True)


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName", ""))


def name_of(pod: Object) -> str:
    """`NAMESPACE/NAME`."""
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _belongs(pod: Object, workload: Object) -> bool:
    """A workload's selector may also match the pods of another, such as its canary."""
    kind, name = workload["kind"], workload["metadata"]["name"]
    if kind == "Deployment":
        kind, name = "ReplicaSet", f"{name}-{pod['metadata'].get('labels', {}).get('pod-template-hash')}"
    elif kind not in ("ReplicaSet", "StatefulSet", "DaemonSet", "Job"):
        return True
    return all(
        (owner["kind"], owner["name"]) == (kind, name)
        for owner in pod["metadata"].get("ownerReferences", ())
        if owner.get("controller")
    )


def _selector_of(workload: Object) -> str:
    selector = workload.get("spec", {}).get("selector")
    selector = selector if isinstance(selector, dict) else {}
    is_plain = all(isinstance(value, str) for value in selector.values())  # as a Service's is
    labels = selector if is_plain else selector.get("matchLabels", {})
    terms = [f"{key}={value}" for key, value in labels.items()] + [
        _OPERATORS[each["operator"]].format(key=each["key"], values=",".join(each.get("values", ())))
        for each in selector.get("matchExpressions", ())
    ]
    if not terms:
        raise UserError(
            f"{workload['kind']} {workload['metadata']['name']} selects no pods; use -l or --node"
        )
    return ",".join(terms)


def spelled(value: str) -> str:
    """kubectl also takes `-n=shop`, and click leaves the sign in the value."""
    return value.removeprefix("=")


def _parameter(flag: str) -> str:
    return "kubectl_" + flag.replace("-", "_")


_options = options(
    click.option("-n", "--namespace", type=spelled, metavar="TEXT", help="Only pods in this namespace."),
    click.option("-A", "--all-namespaces", is_flag=True, help="Pods in every namespace."),
    click.option(
        "-l", "--selector", type=spelled, metavar="TEXT", help="Only pods with these labels, such as app=web."
    ),
    click.option(
        "--node", "node_names", multiple=True, metavar="NAME", help="Only this node. May be repeated."
    ),
    *(
        click.option(f"--{flag}", _parameter(flag), multiple=True, metavar=metavar, help="As for kubectl.")
        for flag, metavar in _LOGIN.items()
    ),
    click.option(
        "--request-timeout",
        callback=lambda context, option, text: text and seconds_in(context, option, text),
        metavar="DURATION",
        help=f"How long a node may take to answer.  [default: {DEFAULT_TIMEOUT_SECONDS:g}s]",
    ),
    click.option(
        "--criproxy-namespace",
        envvar="CRIPROXY_NAMESPACE",
        metavar="NAME",
        help="The chart's namespace.  [default: any, or kube-system if you may not list the pods of all]",
    ),
)
_NAMES = (
    *("namespace", "all_namespaces", "selector", "node_names", "criproxy_namespace", "target"),
    *("request_timeout", *map(_parameter, _LOGIN)),
)
#: As in kubectl, `TYPE NAME` is the same.
target_argument = click.argument(
    "target", nargs=-1, callback=lambda context, argument, words: "/".join(words), metavar="[TYPE/NAME]"
)


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and gives the command one parameter `selection`, with the `target` if it takes one.

    The flags of a group hold for its commands.
    """

    @functools.wraps(command)
    def with_selection(*arguments: Any, **others: Any) -> Any:
        given = click.get_current_context().meta.setdefault(__name__, {})
        given.update({name: value for name in _NAMES if (value := others.pop(name, None))})
        rest = dict(given)
        login = [(flag, value) for flag in _LOGIN for value in rest.pop(_parameter(flag), ())]
        kubectl = Kubectl(login, rest.pop("request_timeout", DEFAULT_TIMEOUT_SECONDS))
        return command(*arguments, selection=Selection(kubectl, **rest), **others)

    return _options(with_selection)
