"""Pulls in the admin API's messages."""

from collections.abc import Iterable

from criproxy.admin.messages import subject_message, timestamp
from criproxy.admin.v1 import pulls_pb2 as pb
from criproxy.core.subject import Subject
from criproxy.features.pulls.view import PullView


def list_message(views: Iterable[PullView]) -> pb.PullList:
    return pb.PullList(pulls=map(pull_message, views))


def _rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 3)


def pull_message(view: PullView) -> pb.Pull:
    return pb.Pull(
        id=view.id,
        image=view.image,
        state=view.state,
        bytes_done=view.bytes_done,
        bytes_total=view.bytes_total,
        bytes_per_second=_rounded(view.bytes_per_second),
        seconds_left=_rounded(view.seconds_left),
        summary=view.describe(),
        position=view.position,
        waiting_for=view.waiting_for,
        behind=view.behind.id if view.behind else "",
        wait_seconds=_rounded(view.wait_seconds),
        registry=view.registry,
        pods=[subject_message(Subject(pod)) for pod in view.pods],
        callers=view.callers,
        priority=view.priority,
        large=view.large,
        pauses=view.pauses,
        created_at=timestamp(view.created_unix) if view.created_unix else None,
        queue_seconds=round(view.queue_seconds, 3),
        pull_seconds=round(view.pull_seconds, 3),
        result=view.result,
        error=view.error,
        background=view.background,
        layers=[
            pb.PullLayer(digest=layer.digest, bytes_done=layer.bytes_done, bytes_total=layer.bytes_total)
            for layer in view.layers
        ],
    )
