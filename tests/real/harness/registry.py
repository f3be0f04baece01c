"""A registry: threads of this process that serve an `ImageStore` over the link, in its weather."""

import base64
import contextlib
import http.server
import json
import re
import socket
import threading
from urllib.parse import unquote

from tests.real.harness.link import USERNAME, Request, hung_up

PATH = re.compile(r"/v2/(.+)/(manifests|blobs)/([^/?]+)")
SCOPE = re.compile(r"scope=repository:([^:]+):")
RANGE = re.compile(r"bytes=(\d+)-(\d*)")
ERROR_CODES = {401: "UNAUTHORIZED", 404: "NOT_FOUND", 416: "RANGE_INVALID", 429: "TOOMANYREQUESTS"}
ANONYMOUS_TOKEN = "anonymous"
UNMETERED_BYTES = 16 * 1024  # manifests and configs pass at once, even on a frozen link
SEND_BUFFER_BYTES = 256 * 1024  # small, so that what counts as sent has all but arrived


class Registry:
    def __init__(self, name, listener, link, images):
        self.name, self.link, self.images = name, link, images
        self.quota_lock = threading.Lock()
        self._listener = listener
        host, _, port = name.partition(":")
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
        with connection, contextlib.suppress(OSError):
            _Handler(connection, address, self)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        # Some runtimes try TLS first, and fall back when the answer is plain HTTP.
        if self.rfile.peek(1).startswith(b"\x16"):
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            raise ConnectionError("this port speaks plain HTTP")

    @property
    def weather(self):
        return self.server.link.weather[self.server.name]

    def do_GET(self):
        registry, link = self.server, self.server.link
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = PATH.match(self.path)
        repository, kind, reference = found.groups() if found else ("", "", "")
        request = Request(registry.name, self.command, repository, kind, reference, self.headers["Range"])
        request.claimed = self._claimed()
        link.requests.append(request)
        self._wait(self.weather.latency_seconds)
        self._hang_at("request")
        if self.path.startswith("/token"):
            self._give_token(request)
        elif (status := self._admit(request)) != 200:
            self._refuse(request, status)
        elif link.rate_limited & {registry.name, repository}:
            self._refuse(request, 429)
        elif blob := registry.images.find(repository, reference):
            if self._charge(request):
                self._send(request, blob)
            else:
                self._refuse(request, 429)
        elif self.path == "/v2/":
            self._send_json(request, 200, {})
        else:
            self._refuse(request, 404)

    do_HEAD = do_POST = do_GET

    def _wait(self, seconds):
        if seconds and hung_up(self.connection, seconds):
            raise ConnectionError("the runtime hung up")

    def _hang_at(self, stage):
        while self.weather.hang == stage:
            self._wait(0.05)

    def _claimed(self):
        with contextlib.suppress(ValueError):
            proof = base64.b64decode(self.headers.get("Authorization", "").partition(" ")[2]).decode()
            return proof.partition(":")[0] or None
        return None

    def _secret(self, account):
        """What proves the account, both as its basic credentials and as its token."""
        password = ({USERNAME: self.weather.password} | self.weather.accounts).get(account)
        return None if password is None else base64.b64encode(f"{account}:{password}".encode()).decode()

    def _charge(self, request):
        """False if the account's quota is spent."""
        quotas = self.weather.quotas
        with self.server.quota_lock:
            if (request.method, request.kind) != ("GET", "manifests") or request.account not in quotas:
                return True
            if not quotas[request.account]:
                return False
            quotas[request.account] -= 1
            return True

    def _admit(self, request):
        if not self.weather.auth:
            return 200
        shown = self.headers["Authorization"]
        if shown == f"{self.weather.auth.title()} {self._secret(request.claimed)}":
            request.account = request.claimed
            return 200
        return self.weather.anonymous if shown == f"Bearer {ANONYMOUS_TOKEN}" else 401

    def _give_token(self, request):
        secret = self._secret(request.claimed)
        token = {None: ANONYMOUS_TOKEN, f"Basic {secret}": secret}.get(self.headers["Authorization"])
        if scope := SCOPE.search(unquote(self.path)):
            request.scope = scope[1]
        if self.command == "POST":
            self._refuse(request, 404)  # no OAuth here: the runtime then asks with GET
        elif token:
            self._send_json(request, 200, {"token": token})
        else:
            self._refuse(request, 401)

    def _send(self, request, blob):
        if self.command == "GET" and request.kind == "manifests":
            self._hang_at("manifest")
        elif ".config." in blob.media_type:
            self._hang_at("config")
        headers = {"Content-Type": blob.media_type, "Docker-Content-Digest": blob.digest}
        status, first, last = 200, 0, blob.size - 1
        if not self.weather.ignore_range and (asked := RANGE.fullmatch(request.range or "")):
            status, first, last = 206, int(asked[1]), min(int(asked[2] or last), last)
            headers["Content-Range"] = f"bytes {first}-{last}/{blob.size}"
        if (size := last + 1 - first) <= 0:
            self._refuse(request, 416)
            return
        request.offset = first
        self._begin(request, status, headers | {"Content-Length": size})
        if self.command == "HEAD":
            return
        with open(self.server.images.path(blob), "rb") as file:
            if blob.size > UNMETERED_BYTES:
                self.server.link.carry(request, self.connection, file, first, size)
            else:
                request.bytes_sent = size  # first: once the runtime has them, a test may be looking
                self.wfile.write(file.read()[first : last + 1])

    def _refuse(self, request, status):
        error = {"code": ERROR_CODES[status], "message": http.HTTPStatus(status).phrase}
        self._send_json(request, status, {"errors": [error]})

    def _send_json(self, request, status, value):
        body = json.dumps(value).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        if status == 401:
            bearer = f'Bearer realm="http://{self.server.name}/token",service="tests"'
            headers["WWW-Authenticate"] = bearer if self.weather.auth == "bearer" else 'Basic realm="tests"'
        self._begin(request, status, headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, request, status, headers):
        request.status = status
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        """`Link.requests` is the log."""
