"""Which live pulls need the same layers."""

from collections.abc import Iterable

from criproxy.features.pulls.pull import Pull


class Sharing:
    def __init__(self) -> None:
        self._by_layer: dict[str, set[Pull]] = {}
        self._layers: dict[Pull, list[str]] = {}

    def add(self, pull: Pull, digests: Iterable[str]) -> None:
        """Note the layers that a pull lacked when it was sized."""
        self.remove(pull)
        self._layers[pull] = list(digests)
        for digest in self._layers[pull]:
            self._by_layer.setdefault(digest, set()).add(pull)

    def remove(self, pull: Pull) -> None:
        for digest in self._layers.pop(pull, ()):
            self._by_layer[digest].remove(pull)
            if not self._by_layer[digest]:
                del self._by_layer[digest]

    def others(self, pull: Pull, digests: Iterable[str]) -> list[Pull]:
        """The other pulls that need any of these layers, in order of arrival."""
        found = {other for digest in digests for other in self._by_layer.get(digest, ())} - {pull}
        return sorted(found, key=lambda other: other.ticket.arrival)
