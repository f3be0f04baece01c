"""Settings for what runs on grpcio: the clients, the admin API and the simulator."""

import grpc

from criproxy.relay.call import Code

#: Calls that may wait for a server's event loop to pick them up.
MAX_PENDING_CALLS = 100_000

CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    # A fixed window, so that a subscriber that stops reading is noticed.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Past grpcio's own 8 KiB, an error would change its code.
    ("grpc.max_metadata_size", 16 * 2**20),
    ("grpc.absolute_max_metadata_size", 16 * 2**20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_retries", 0),  # or a call is replayed after a GOAWAY
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]

TO_GRPC = {code: grpc.StatusCode[code.name] for code in Code}
FROM_GRPC = {status: code for code, status in TO_GRPC.items()}
