"""Container events for every subscriber, on every runtime."""

from criproxy.features import Entry

ENTRY = Entry(
    feature="feature:EventFeature",
    service="service:EventsService",
    metrics="metrics:register",
    commands={"events": ("cli:events", "Follow container events.")},
)
