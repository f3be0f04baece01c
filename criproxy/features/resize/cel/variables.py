"""What a rule can read. Each dotted name is one variable, so each can be unknown, or fetched, on its own."""

SIZE_FIELDS = {"cpu_request": "cpuRequest", "cpu_limit": "cpuLimit", "memory_limit": "memoryLimit"}

#: In cores or bytes.
AMOUNTS = (
    *(f"{size}.{field}" for size in ("old", "new", "target") for field in SIZE_FIELDS.values()),
    "target.memoryRequest",
    "usage.cpu",
    "usage.memory",
)
PRESSURES = ("node.pressure.cpu", "node.pressure.memory", "node.pressure.io")
WHOLE_NUMBERS = ("pod.priority",)
#: Kept in seconds until a rule reads them.
DURATIONS = ("sinceLastResize",)
TEXTS = ("pod.name", "pod.namespace", "pod.uid", "pod.qosClass", "container.name", "container.image")
QOS_CLASSES = ("Guaranteed", "Burstable", "BestEffort")
MAPS = ("pod.labels", "pod.annotations", "node.labels")
#: These differ at each retry of one resize.
DRIFTING = frozenset({"usage.cpu", "usage.memory", *PRESSURES, *DURATIONS})
VARIABLES = (*AMOUNTS, *PRESSURES, *WHOLE_NUMBERS, *DURATIONS, *TEXTS, *MAPS)
