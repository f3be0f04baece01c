"""Estimates of an expression's work, since evaluation can't be interrupted.

One unit is one operation, or 16 bytes of text that an operation reads or writes: about 0.2 µs.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from criproxy.features.resize.cel import tree
from criproxy.features.resize.cel.variables import MAPS, TEXTS
from criproxy.policy.v1.cel_pb2 import Loop, Node

#: On an ordinary pod. A rule above this is refused at load.
MAX_COST = 1_000_000
#: At worst, on the real input. A rule above this is not run on the event loop.
QUICK_COST = 25_000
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


Names = Mapping[str, Extent]

_ORDINARY_POD = {
    **dict.fromkeys(TEXTS, Extent(length=256)),
    **dict.fromkeys(MAPS, Extent(64, 128, 1)),
    **{f"keys of {name}": Extent(length=128) for name in MAPS},
    "pod.annotations": Extent(64, 4096, 1),  # Kubernetes allows 256 KiB in all
}
_NUMBER_AS_TEXT = 32
_LOOKUPS = frozenset({"_[_]", "_[?_]", "_?._"})
_CHOICES = frozenset({"_?_:_", "orValue", "or", "value", "dyn", "optional.of", "optional.ofNonZeroValue"})
_SCALARS = frozenset(
    {"_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "_&&_", "_||_", "!_", "_-_", "-_", "_*_", "_/_", "_%_"}
    | {"@in", "size", "contains", "startsWith", "endsWith", "matches", "quantity", "double", "int"}
)
_SEARCHES = frozenset({"contains", "indexOf", "lastIndexOf", "replace", "split"})
_IN_PYTHON = frozenset({"quantity", "formatCpu", "formatMemory", tree.ROUNDING_FUNCTION})


def ordinary(root: Node) -> float:
    return _Ordinary().of(root, _ORDINARY_POD)[0]


def at_worst(root: Node, names: Names) -> float:
    """`names` comes from `measure`."""
    return _Worst().of(root, names)[0]


def measure(values: Mapping[str, object]) -> tuple[tuple[str, Extent], ...]:
    """Rounded up to powers of two, so that most pods measure the same."""

    def longest(texts: Iterable[str]) -> int:
        return 1 << max(max(map(len, texts), default=0), 63).bit_length()

    names = dict.fromkeys(TEXTS, Extent(length=longest(str(values.get(name, "")) for name in TEXTS)))
    for name in MAPS:
        if isinstance(found := values.get(name), Mapping):
            key_length = longest(found)
            names[name] = Extent(1 << len(found).bit_length(), max(key_length, longest(found.values())), 1)
            names[f"keys of {name}"] = Extent(length=key_length)
    return tuple(names.items())


class _Ordinary:
    def of(self, node: Node, names: Names) -> tuple[float, Extent]:
        kind = node.WhichOneof("kind")
        if kind == "constant":
            return 1, Extent(length=len(node.constant.text) + len(node.constant.data))
        if kind == "variable":
            return 1, names.get(node.variable.name, Extent())
        if kind == "loop":
            return self._loop(node.loop, names)
        parts = [self.of(child, names) for child in tree.children(node)]
        cost, extents = 1 + sum(cost for cost, _ in parts), [extent for _, extent in parts]
        if kind in ("list", "map"):
            inner = _largest(extents)
            return cost, Extent(max(len(extents), inner.items), inner.length, inner.depth + 1)
        function = node.call.function
        if kind == "select" or function in _LOOKUPS:
            return cost, extents[0].element
        if function in _CHOICES:
            return cost, _largest(extents)
        result = Extent() if function in _SCALARS else self._result(function, extents)
        return cost + self._call(node, extents, result), result

    def _call(self, node: Node, arguments: list[Extent], result: Extent) -> float:
        return sum(extent.weight for extent in (*arguments, result))

    def _result(self, function: str, arguments: list[Extent]) -> Extent:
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
                items = int(max(largest.items, 1) ** largest.depth)
                return Extent(length=items * (length + _NUMBER_AS_TEXT))
            case "strings.quote":
                return Extent(length=2 * length + 2)
        return largest._replace(length=max(largest.length, _NUMBER_AS_TEXT))

    def _loop(self, loop: Loop, names: Names) -> tuple[float, Extent]:
        (over_cost, over), (start_cost, start) = self.of(loop.over, names), self.of(loop.start, names)
        item = names.get(f"keys of {loop.over.variable.name}", over.element)
        inside = {**names, loop.item_name: item, loop.total_name: start}
        (condition_cost, _), (step_cost, step) = self.of(loop.condition, inside), self.of(loop.step, inside)
        # The macros that build a list add at most one item in each turn.
        total = step._replace(items=max(step.items, over.items)) if step.depth else step
        result_cost, result = self.of(loop.result, {**names, loop.total_name: total})
        turns = over.items and over.items * (condition_cost + step_cost + self._copying(total))
        return over_cost + start_cost + turns + result_cost, result

    def _copying(self, total: Extent) -> float:
        return 0


class _Worst(_Ordinary):
    def _call(self, node: Node, arguments: list[Extent], result: Extent) -> float:
        function = node.call.function
        if function in ("@in", "size") and tree.children(node)[-1].variable.name in MAPS:
            return arguments[0].element.weight + arguments[-1].items
        cost = super()._call(node, arguments, result)
        if function == "matches":
            steps = _pattern_steps(tree.literal_argument(node, "matches"))
            # The library compiles the pattern anew for each match.
            return cost + steps * (8 + steps / 32 + arguments[0].length / 8)
        if function in _SEARCHES:
            return cost + arguments[0].length * arguments[1].weight / 4
        if function == "format" and not node.call.target.HasField("constant"):
            return math.inf
        return cost + (100 if function in _IN_PYTHON else 0)

    def _result(self, function: str, arguments: list[Extent]) -> Extent:
        result = super()._result(function, arguments)
        return result._replace(items=result.length + 1) if function == "split" else result

    def _copying(self, total: Extent) -> float:
        """The list that a macro builds is copied in each turn."""
        return total.items / 8


def _pattern_steps(pattern: str | None) -> float:
    """About how long the compiled pattern is. A class of Unicode characters takes thousands of steps."""
    if pattern is None or not pattern.isascii() or re.search(r"\\[pPx]", pattern):
        return math.inf
    counts = [max(int(count), 1) for count in re.findall(r"(\d{1,4}),?\}", pattern)]
    return len(pattern) * min(math.prod(counts), 1000) if "){" in pattern else len(pattern) + sum(counts)


def _largest(extents: Iterable[Extent]) -> Extent:
    return Extent(*map(max, zip(Extent(), *extents, strict=True)))
