"""The registry's public ports: threads of this process that relay to docker-registry over the link."""

import base64
import contextlib
import http.client
import http.server
import json
import re
import socket
import threading

from tests.real.harness.link import PASSWORD, PRIVATE_REGISTRY, USERNAME, Request

PATH = re.compile(r"/v2/(.+)/(manifests|blobs)/([^/?]+)")
AUTHORIZATION = "Basic " + base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
SEND_BUFFER_BYTES = 256 * 1024  # small, so that what counts as sent has all but arrived


class Port:
    def __init__(self, registry, listener, link, upstream_path):
        self.registry, self.link, self.upstream_path = registry, link, upstream_path
        self._listener = listener
        host, _, port = registry.partition(":")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        listener.bind((host, int(port)))
        listener.listen(1024)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, connection, address):
        with connection, contextlib.suppress(OSError, http.client.HTTPException):
            _Relay(connection, address, self)


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        # Some runtimes try TLS first, and fall back when the answer is plain HTTP.
        if self.rfile.peek(1).startswith(b"\x16"):
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            raise ConnectionError("this port speaks plain HTTP")

    def do_GET(self):
        port, link = self.server, self.server.link
        found = PATH.match(self.path)
        repository, kind, reference = found.groups() if found else ("", "", "")
        request = Request(port.registry, self.command, repository, kind, reference, self.headers["Range"])
        link.requests.append(request)
        if port.registry == PRIVATE_REGISTRY and self.headers["Authorization"] != AUTHORIZATION:
            self._refuse(request, 401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="tests"'})
        elif link.rate_limited & {port.registry, repository}:
            self._refuse(request, 429, "TOOMANYREQUESTS", {})
        else:
            self._relay(request)

    do_HEAD = do_GET

    def _relay(self, request):
        link = self.server.link
        wanted = {"Accept": ", ".join(self.headers.get_all("Accept", []))}
        if request.range and not link.ignore_range:
            wanted["Range"] = request.range
        with contextlib.closing(http.client.HTTPConnection(request.registry)) as upstream:
            upstream.sock = socket.socket(socket.AF_UNIX)
            upstream.sock.connect(str(self.server.upstream_path))
            upstream.request(self.command, self.path, headers=wanted)
            with upstream.getresponse() as reply:
                self._begin(request, reply.status, dict(reply.getheaders()))
                if reply.length is None:
                    raise ConnectionError("the registry gave no length")
                link.carry(request, reply, reply.length, self.connection)

    def _refuse(self, request, status, code, headers):
        body = json.dumps({"errors": [{"code": code, "message": http.HTTPStatus(status).phrase}]}).encode()
        self._begin(
            request, status, headers | {"Content-Type": "application/json", "Content-Length": len(body)}
        )
        if self.command == "GET":
            self.wfile.write(body)

    def _begin(self, request, status, headers):
        request.status = status
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """`Link.requests` is the log."""
