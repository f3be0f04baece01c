"""Image references, normalised as container runtimes do."""

import re
from collections.abc import Sequence

DOCKER_HUB = "docker.io"


def _split(reference: str) -> tuple[str, str]:
    if is_short(reference):
        return DOCKER_HUB, reference
    first, _, rest = reference.partition("/")
    return DOCKER_HUB if first == "index.docker.io" else first, rest


def is_short(reference: str) -> bool:
    """It names no registry."""
    first, slash, _ = reference.partition("/")
    return not (slash and ("." in first or ":" in first or first == "localhost" or first != first.lower()))


def registry_of(reference: str) -> str:
    return _split(reference)[0]


def is_image_id(reference: str) -> bool:
    """Some runtimes write an ID as bare hex."""
    return reference.startswith("sha256:") or bool(re.fullmatch("[0-9a-f]{64}", reference))


def normalise(reference: str) -> str:
    """`nginx` becomes `docker.io/library/nginx:latest`. An image ID stays as it is."""
    if not reference or is_image_id(reference):
        return reference
    registry, path = _split(reference)
    if registry == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    if ":" not in path and "@" not in path:
        path += ":latest"
    return f"{registry}/{path}"


def spellings(*references: str) -> tuple[str, ...]:
    """The references as written and then normalised, without blanks or repeats."""
    return tuple(dict.fromkeys(filter(None, (*references, *map(normalise, references)))))


def repository_of(reference: str) -> str:
    """Normalised, with no tag or digest."""
    head, slash, name = normalise(reference).partition("@")[0].rpartition("/")
    return head + slash + name.partition(":")[0]


def stored_name(reference: str) -> str:
    """The name under which a runtime keeps what it pulls. Beside a digest, a tag means nothing."""
    _, at, digest = reference.partition("@")
    return f"{repository_of(reference)}@{digest}" if at else normalise(reference)


def without_guesses(names: Sequence[str]) -> tuple[str, ...]:
    """`spellings`, for a runtime that may find a short name in any registry."""
    guesses = {
        normalise(name): name if ":" in name else f"{name}:latest"
        for name in names
        if is_short(name) and not is_image_id(name)
    }
    return tuple(dict.fromkeys(guesses.get(name, name) for name in names))
