"""An estimate of an expression's work on a large pod, made at load because evaluation can't be interrupted.

One unit is one operation, or 16 bytes of text that an operation reads or writes.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from criproxy.features.resize.cel.tree import children
from criproxy.features.resize.cel.variables import MAPS, TEXTS
from criproxy.policy.v1.cel_pb2 import Loop, Node

MAX_COST = 1_000_000
_BYTES_PER_UNIT = 16


class Extent(NamedTuple):
    """How large a value can be. Both bounds hold at any depth."""

    #: Of a list or a map.
    items: int = 0
    #: Of a string.
    length: int = 0
    #: How many lists or maps lie within one another.
    depth: int = 0

    @property
    def weight(self) -> int:
        return int(max(self.items, 1) ** self.depth) * (1 + self.length // _BYTES_PER_UNIT)

    @property
    def element(self) -> "Extent":
        return Extent(self.items if self.depth > 1 else 0, self.length, max(self.depth - 1, 0))


_VARIABLES = {
    **dict.fromkeys(TEXTS, Extent(length=256)),
    "pod.labels": Extent(64, 128, 1),
    "pod.annotations": Extent(64, 4096, 1),  # Kubernetes allows 256 KiB in all
}
_KEY = Extent(length=128)
_NUMBER_AS_TEXT = 32
_LOOKUPS = frozenset({"_[_]", "_[?_]", "_?._"})
_CHOICES = frozenset({"_?_:_", "orValue", "or", "value", "dyn", "optional.of", "optional.ofNonZeroValue"})
_SCALARS = frozenset(
    {"_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "_&&_", "_||_", "!_", "_-_", "-_", "_*_", "_/_", "_%_"}
    | {"@in", "size", "contains", "startsWith", "endsWith", "matches", "quantity", "double", "int"}
)


def estimate(root: Node) -> int:
    return _estimate(root, _VARIABLES)[0]


def _estimate(node: Node, names: Mapping[str, Extent]) -> tuple[int, Extent]:
    kind = node.WhichOneof("kind")
    if kind == "constant":
        return 1, Extent(length=len(node.constant.text) + len(node.constant.data))
    if kind == "variable":
        return 1, names.get(node.variable.name, Extent())
    if kind == "loop":
        return _loop(node.loop, names)
    parts = [_estimate(child, names) for child in children(node)]
    cost, extents = 1 + sum(cost for cost, _ in parts), [extent for _, extent in parts]
    if kind in ("list", "map"):
        inner = _largest(extents)
        return cost, Extent(max(len(extents), inner.items), inner.length, inner.depth + 1)
    function = node.call.function
    if kind == "select" or function in _LOOKUPS:
        return cost, extents[0].element
    if function in _CHOICES:
        return cost, _largest(extents)
    result = Extent() if function in _SCALARS else _result(function, extents)
    return cost + sum(extent.weight for extent in (*extents, result)), result


def _result(function: str, arguments: list[Extent]) -> Extent:
    largest, length = _largest(arguments), sum(argument.length for argument in arguments)
    match function:
        case "_+_" if largest.depth:
            return largest._replace(items=sum(argument.items for argument in arguments))
        case "_+_":
            return Extent(length=length)
        case "split":
            return Extent(min(length, 64), length, 1)
        case "replace":
            return Extent(length=(arguments[0].length + 1) * max(arguments[2].length, 1))
        case "join" | "format":
            return Extent(length=int(max(largest.items, 1) ** largest.depth) * (length + _NUMBER_AS_TEXT))
        case "strings.quote":
            return Extent(length=2 * length + 2)
    return largest._replace(length=max(largest.length, _NUMBER_AS_TEXT))


def _loop(loop: Loop, names: Mapping[str, Extent]) -> tuple[int, Extent]:
    (over_cost, over), (start_cost, start) = _estimate(loop.over, names), _estimate(loop.start, names)
    item = _KEY if loop.over.variable.name in MAPS else over.element
    inside = {**names, loop.item_name: item, loop.total_name: start}
    (condition_cost, _), (step_cost, step) = _estimate(loop.condition, inside), _estimate(loop.step, inside)
    # The macros that build a list add at most one item in each turn.
    total = step._replace(items=max(step.items, over.items)) if step.depth else step
    result_cost, result = _estimate(loop.result, {**names, loop.total_name: total})
    return over_cost + start_cost + over.items * (condition_cost + step_cost) + result_cost, result


def _largest(extents: Iterable[Extent]) -> Extent:
    return Extent(*map(max, zip(Extent(), *extents, strict=True)))
