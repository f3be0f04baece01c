"""The real daemon with its default features, between two ends that aren't bound by grpcio's manners."""

import asyncio
import gzip

import pytest

from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from tests.relay.raw import HEADERS, OK, Half, ask, framed
from tests.relay.scripted import PULL, STREAM, UNARY, UNKNOWN

#: GetContainerEvents is shared only for an empty request; this one is relayed.
PATHS = [UNARY, PULL, STREAM, UNKNOWN]
PATHS += [METHODS[name].path for name in ("UpdateContainerResources", "GetContainerEvents")]
REQUEST = cri.PullImageRequest(image=cri.ImageSpec(image="app")).SerializeToString()
ODD = [(b"x-name", "café\t100%".encode()), (b"x-plain", b"100%"), (b"user-agent", b"grpc-go/1.72.1")]


@pytest.fixture
async def daemon(raw, folder, start_daemon):
    daemon = await asyncio.to_thread(start_daemon, folder / "raw.sock")
    yield daemon
    await asyncio.to_thread(daemon.stop)


async def exchanges(daemon, raw, reply, data=None, metadata=()):
    """For each path, what the runtime received and what the caller did."""
    for raw.path in PATHS:
        raw.reply, raw.seen = reply, []
        answer = await ask(daemon.listen, raw.path, data or framed(REQUEST), metadata)
        [request] = raw.seen
        yield request, answer


async def test_errors_compression_and_the_longest_deadline_pass(daemon, raw):
    status = [(b"grpc-status", b"5"), (b"grpc-message", b"100%25 caf%C3%A9%0A"), (b"x-why", b"because")]
    async for _, answer in exchanges(daemon, raw, Half(HEADERS + status)):
        assert [answer.values(key) for key, _ in status] == [[value] for _, value in status]

    zipped, encoding = framed(gzip.compress(REQUEST), compressed=True), [(b"grpc-encoding", b"gzip")]
    async for request, answer in exchanges(
        daemon, raw, Half(HEADERS + encoding, zipped, OK), zipped, encoding
    ):
        assert request.data == answer.data == zipped

    endless = [(b"grpc-timeout", b"2562048H")]  # Go's largest duration
    async for _, answer in exchanges(daemon, raw, Half(HEADERS, framed(b""), OK), metadata=endless):
        assert answer.values(b"grpc-status") == [b"0"]


async def test_odd_metadata_passes_as_it_came_and_reaches_no_log(daemon, raw):
    metadata = [*ODD, (b"x-token", b"SECRET\xff")]
    reply = Half(HEADERS + ODD, framed(b"pong"), [*OK, *metadata])
    async for request, answer in exchanges(daemon, raw, reply, metadata=metadata):
        assert (answer.data, answer.values(b"grpc-status")) == (framed(b"pong"), [b"0"])
        assert request.values(b"x-name") * 2 == answer.values(b"x-name") == [ODD[0][1]] * 2
        assert request.values(b"x-plain") == [b"100%"]
        assert request.values(b"user-agent") == [b"grpc-go/1.72.1"]
    await asyncio.to_thread(daemon.stop)
    assert "SECRET" not in daemon.log_path.read_text()
