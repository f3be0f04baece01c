"""Reading and adjusting the syntax tree of a checked expression."""

from collections.abc import Iterator

from criproxy.policy.v1.cel_pb2 import Checked, Node

#: No expression can spell this name.
ROUNDING_FUNCTION = "@decimal"
_ARITHMETIC = frozenset({"add_double", "subtract_double", "multiply_double", "divide_double"})


def children(node: Node) -> list[Node]:
    match node.WhichOneof("kind"):
        case "select":
            return [node.select.operand]
        case "call":
            return [*([node.call.target] if node.call.HasField("target") else []), *node.call.arguments]
        case "list":
            return list(node.list.items)
        case "map":
            return [part for entry in node.map.entries for part in (entry.key, entry.value)]
        case "loop":
            loop = node.loop
            return [loop.over, loop.start, loop.condition, loop.step, loop.result]
    return []


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from walk(child)


def literal_argument(node: Node, function: str) -> str | None:
    """The last argument, if `node` calls `function` and that argument is a string literal."""
    if node.call.function != function or not node.call.arguments:
        return None
    constant = node.call.arguments[-1].constant
    return constant.text if constant.HasField("text") else None


def round_arithmetic(checked: Checked) -> None:
    """Pass the result of each calculation with doubles through ROUNDING_FUNCTION.

    In binary, 400m less 300m is a little more than 100m, and a rule would decline at its own boundary.
    """
    next_id = max(node.id for node in walk(checked.root)) + 1

    def visit(node: Node, within_calculation: bool) -> None:
        nonlocal next_id
        known = node.id in checked.references
        calculates = known and not _ARITHMETIC.isdisjoint(checked.references[node.id].overloads)
        for child in children(node):
            visit(child, calculates)
        if calculates and not within_calculation:
            wrapper = Node(id=next_id)
            wrapper.call.function = ROUNDING_FUNCTION
            wrapper.call.arguments.append(node)
            node.CopyFrom(wrapper)
            next_id += 1

    visit(checked.root, False)


def to_decimal(value: float) -> float:
    """Nine decimal places, as in a Kubernetes quantity, and no more digits than a double gets right."""
    return round(value, 9) if -1e6 < value < 1e6 else float(f"{value:.15g}")
