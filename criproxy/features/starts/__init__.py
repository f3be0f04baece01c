"""The starts feature."""

from criproxy.features import Entry

ENTRY = Entry(
    feature="feature:StartFeature",
    service="service:StartsService",
    metrics="metrics:register",
    commands={"explain": ("cli:explain", "Show where the time of a pod's start went.")},
)
