"""The grpcio settings without which a relay changes what passes through it."""

import grpc

from criproxy.relay.call import Code

#: Headers, trailers and error text together. Past grpcio's own 8 KiB, an error would change its code.
MAX_METADATA_BYTES = 16 * 2**20
#: Calls that may wait for the event loop to pick them up.
MAX_PENDING_CALLS = 100_000
#: How much of a stream may arrive before we read it. A larger message passes in steps.
WINDOW_BYTES = 2**20

_BOTH_SIDES = [
    ("grpc.enable_channelz", 0),  # statistics that nobody reads, kept for every call
    # A unix socket has no bandwidth to probe, and each probe wakes both ends. The window is fixed instead.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    # The two ends enforce their own limits.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
]

SERVER_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]

# No keepalive: runtimes answer pings with `too_many_pings`, which ends every stream.
CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    *_BOTH_SIDES,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_retries", 0),  # or a call is replayed after a GOAWAY
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]

TO_GRPC = {code: grpc.StatusCode[code.name] for code in Code}
FROM_GRPC = {status: code for code, status in TO_GRPC.items()}
