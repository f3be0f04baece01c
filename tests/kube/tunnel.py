"""An HTTP proxy on a loopback port. Whatever host is asked for, it leads to one loopback port."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Tunnel(ThreadingHTTPServer):
    """Its account is me:CANARY."""

    def __init__(self, port, tls=None, new_socket=socket.socket):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = tls.wrap_socket(new_socket(), server_side=True) if tls else new_socket()
        self.server_bind()
        self.server_activate()
        self.port, self.new_socket, self.asked = port, new_socket, []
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
        with suppress(OSError), self.server.new_socket() as far:
            far.connect(("127.0.0.1", self.server.port))
            other = {self.connection: far, far: self.connection}
            while is_known and (data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16)):
                other[ready].sendall(data)
