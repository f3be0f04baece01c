"""What a rule can read. Each dotted name is one variable, so each can be unknown, or fetched, on its own."""

SIZE_FIELDS = {"cpu_request": "cpuRequest", "cpu_limit": "cpuLimit", "memory_limit": "memoryLimit"}

NUMBERS = (
    *(f"{size}.{field}" for size in ("old", "new") for field in SIZE_FIELDS.values()),
    "usage.cpu",
    "usage.memory",
)
TEXTS = ("pod.name", "pod.namespace", "pod.uid", "container.name", "container.image")
MAPS = ("pod.labels", "pod.annotations")
VARIABLES = (*NUMBERS, *TEXTS, *MAPS)
