"""The errors that are our own. Each says that it is ours, and which setting caused it."""

from criproxy.core.subject import Pod
from criproxy.core.text import format_bytes, format_seconds, safe
from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduling.scheduler import OPAQUE_STALL_FACTOR
from criproxy.features.pulls.scheduling.ticket import Timeout
from criproxy.relay.call import CallError, Code


def timed_out(pull: Pull, spec: PullSpec) -> CallError:
    ticket, progress = pull.ticket, pull.progress
    where = (
        f", at {format_bytes(progress.bytes_done)} of {format_bytes(progress.bytes_total)}"
        if progress
        else ""
    )
    if ticket.timeout is Timeout.QUEUE:
        waited = format_seconds(spec.queue_timeout)
        why = f"waited {waited} in the queue for {ticket.held_for or 'its turn'} (queueTimeout)"
    elif ticket.timeout is Timeout.STALL and ticket.opaque:
        silent = format_seconds(OPAQUE_STALL_FACTOR * spec.stall_timeout)
        why = f"stalled: silent for {silent} while others waited ({OPAQUE_STALL_FACTOR} times stallTimeout)"
    elif ticket.timeout is Timeout.STALL:
        why = f"stalled: no new byte for {format_seconds(spec.stall_timeout)}{where} (stallTimeout)"
    else:
        why = f"timed out after {format_seconds(spec.pull_timeout)} at the runtime{where} (pullTimeout)"
    return CallError(Code.DEADLINE_EXCEEDED, f"criproxy: the pull {why}")


def queue_full(limit: int) -> CallError:
    return CallError(Code.RESOURCE_EXHAUSTED, f"criproxy: the pull queue is full, with {limit} calls waiting")


def pod_deleted(pod: Pod) -> CallError:
    return CallError(Code.CANCELLED, f"criproxy: pod {safe(str(pod))} was deleted")


def cancelled_by_operator() -> CallError:
    return CallError(Code.CANCELLED, "criproxy: the pull was cancelled with `criproxy pulls cancel`")


def caller_left() -> CallError:
    return CallError(Code.CANCELLED, "the caller cancelled the pull, or its deadline passed")


def interrupted() -> CallError:
    return CallError(Code.UNAVAILABLE, "criproxy: the pull was interrupted")
