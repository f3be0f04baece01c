"""One subscriber that keeps up, and others that stop reading or just vanish."""

import threading
from contextlib import suppress

import grpc

from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.options import CHANNEL_OPTIONS

CRI_EVENTS = METHODS["GetContainerEvents"].path
ADMIN_STREAMS = ("/criproxy.admin.v1.Events/Watch", "/criproxy.admin.v1.Pulls/WatchPulls")
#: Else gRPC would read megabytes ahead, and the proxy would never notice the stall.
SMALL_WINDOW = (
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1024),
    ("grpc.use_local_subchannel_pool", 1),
)


class Subscribers:
    def __init__(self, proxy):
        self._proxy = proxy
        #: The IDs that the steady subscriber heard had started.
        self.started = set()
        self.events = 0
        self._channel = grpc.insecure_channel(proxy.endpoint, CHANNEL_OPTIONS)
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read)

    def __enter__(self):
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._channel.close()
        self._reader.join()

    def _read(self):
        while not self._closing.wait(0.05):
            with suppress(grpc.RpcError, ValueError):  # ValueError: the channel was closed
                for message in self._channel.unary_stream(CRI_EVENTS)(b"", wait_for_ready=True):
                    event = cri.ContainerEventResponse.FromString(message)
                    self.events += 1
                    if event.container_event_type == cri.CONTAINER_STARTED_EVENT:
                        self.started.add(event.container_id)

    def stall(self, turn):
        turn.note("subscriber stalls")
        with (
            grpc.insecure_channel(self._proxy.endpoint, SMALL_WINDOW) as kubelet_side,
            grpc.insecure_channel(f"unix://{self._proxy.admin_socket}", SMALL_WINDOW) as admin_side,
        ):
            streams = [kubelet_side.unary_stream(CRI_EVENTS)(b"") for _ in range(turn.randint(1, 4))]
            streams += [admin_side.unary_stream(path)(b"") for path in ADMIN_STREAMS]
            turn.linger(5, 40)
            for stream in streams[::2]:  # the others just lose their connection
                stream.cancel()
