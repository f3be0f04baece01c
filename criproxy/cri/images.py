"""Image references, normalised as container runtimes do."""

DOCKER_HUB = "docker.io"


def _split(reference: str) -> tuple[str, str]:
    first, slash, rest = reference.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost" or first != first.lower()):
        return DOCKER_HUB if first == "index.docker.io" else first, rest
    return DOCKER_HUB, reference


def registry_of(reference: str) -> str:
    return _split(reference)[0]


def is_image_id(reference: str) -> bool:
    return reference.startswith("sha256:")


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
