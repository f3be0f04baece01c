"""Reading containerd's own events."""

from types import SimpleNamespace

import pytest

from criproxy.cri.containerd.v1 import events_pb2 as pb
from criproxy.runtimes.base import TaskEvent
from criproxy.runtimes.containerd import tasks


@pytest.mark.parametrize(
    ("seconds", "nanos", "ending"),
    [(1, 5, (3, 10**9 + 5)), (0, -1, None), (10**10, 0, None), (2**63 - 1, 0, None)],
)
async def test_an_exit_at_an_impossible_time_is_still_a_stop(seconds, nanos, ending):
    async def follow(method, request, read):
        ended = pb.TaskExit(container_id="a", id="a", exit_status=3).SerializeToString()
        at = {"seconds": seconds, "nanos": nanos}
        read(pb.Envelope(timestamp=at, topic="/tasks/exit", event={"value": ended}).SerializeToString())

    heard = []
    await tasks.follow(SimpleNamespace(follow=follow), heard.append)
    assert heard == [TaskEvent("a", "STOPPED", ending)]
