"""The events feature's link in the chain."""

from criproxy.feature import Context, Feature


class EventFeature(Feature):
    name = "events"

    def __init__(self, context: Context) -> None:
        self._context = context
