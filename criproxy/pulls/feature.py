"""The pulls feature's link in the chain."""

from criproxy.feature import Context, Feature


class PullFeature(Feature):
    name = "pulls"

    def __init__(self, context: Context) -> None:
        self._context = context
