"""The resize feature's link in the chain."""

from criproxy.feature import Context, Feature


class ResizeFeature(Feature):
    name = "resize"

    def __init__(self, context: Context) -> None:
        self._context = context
