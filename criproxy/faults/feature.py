"""The faults feature's link in the chain."""

from criproxy.feature import Context, Feature


class FaultFeature(Feature):
    name = "faults"

    def __init__(self, context: Context) -> None:
        self._context = context
