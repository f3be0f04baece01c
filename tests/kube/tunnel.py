"""An HTTP proxy on a loopback port. Whatever host is asked for, it leads to one loopback port."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Tunnel(ThreadingHTTPServer):
    """Its account is me:CANARY."""

    def __init__(self, port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.port, self.asked = port, []
        self.url = f"{'https' if tls else 'http'}://me:CANARY@127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.server.asked.append(self.path)
        is_known = self.headers["Proxy-Authorization"] == "Basic bWU6Q0FOQVJZ"
        self.send_response(200 if is_known else 407, "CANARY")
        self.end_headers()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as far:
            other = {self.connection: far, far: self.connection}
            while is_known and (data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16)):
                other[ready].sendall(data)
