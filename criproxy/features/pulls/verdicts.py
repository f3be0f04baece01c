"""The errors that are our own. Each says that it is ours, and which setting caused it."""

from criproxy.core.subject import Pod
from criproxy.core.text import format_bytes, format_seconds, safe
from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduling.scheduler import OPAQUE_STALL_FACTOR
from criproxy.features.pulls.scheduling.ticket import Timeout
from criproxy.relay.call import CallError, Code

NO_ROOM_FOR_BACKGROUND = "criproxy: no room for background work"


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


def too_large(byte_count: int, most: int) -> CallError:
    return CallError(
        Code.RESOURCE_EXHAUSTED,
        f"criproxy: the image is {format_bytes(byte_count)} compressed, and this node allows "
        f"{format_bytes(most)}; use a smaller image, or raise maxImageSize in the PullPolicy",
    )


def no_room(byte_count: int, needed: int, room: int, others: int) -> CallError:
    beside = f", of which other pulls need {format_bytes(others)}" if others else ""
    return CallError(
        Code.RESOURCE_EXHAUSTED,
        f"criproxy: no room for this image of {format_bytes(byte_count)}: it needs at least "
        f"{format_bytes(needed)} more to download and unpack, and the disk has {format_bytes(room)} "
        f"once the kubelet has freed what it can{beside}; use a smaller image or a larger disk, or set "
        "diskGuard: false in the PullPolicy",
    )


def no_room_to_spare(needed: int, room: int) -> CallError:
    return _no_room_for_background(
        f"it may need {format_bytes(needed)}, and the disk has {format_bytes(max(room, 0))} to spare "
        "before the kubelet collects images"
    )


def outgrew_the_room() -> CallError:
    return _no_room_for_background(
        "the disk is about to run short of bytes or inodes, by the kubelet's limits"
    )


def _no_room_for_background(why: str) -> CallError:
    return CallError(
        Code.RESOURCE_EXHAUSTED, f"{NO_ROOM_FOR_BACKGROUND}: {why}; free some, or use a larger disk"
    )


def taken_over() -> CallError:
    return CallError(Code.ABORTED, "criproxy: a pull that is needed sooner has taken it over")


def cannot_be_taken_over() -> CallError:
    return CallError(Code.CANCELLED, "criproxy: the kubelet's pull couldn't go on from this one's bytes")


def kubelet_goes_past() -> CallError:
    return CallError(
        Code.FAILED_PRECONDITION,
        "criproxy: layers aren't fetched ahead while the kubelet's pulls go past criproxy; "
        "`criproxy doctor` says how to mend that",
    )


def is_ours(error: CallError) -> bool:
    return error.message.startswith("criproxy: ")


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
