"""A stand-in for the API server, on a loopback port. The tests in tests/real use the real one."""

import contextlib
import json
import queue
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def pod_json(name, uid=None, *, metadata=None, spec=None, status=None):
    own = {"name": name, "namespace": "default", "uid": uid or f"uid-{name}"}
    return {"metadata": own | (metadata or {}), "spec": spec or {}, "status": status or {}}


def configmap_json(data, **fields):
    return {
        "metadata": {"name": "criproxy", "namespace": "kube-system", "uid": "uid-map"},
        "data": data,
    } | fields


def write_kubeconfig(path, server, cluster=None, user=None):
    settings = {
        "clusters": [{"name": "c", "cluster": {"server": server} | (cluster or {})}],
        "users": [{"name": "u", "user": user or {}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    temporary = path.with_suffix(".new")
    temporary.write_text(json.dumps(settings))
    return temporary.replace(path)


@dataclass
class Request:
    method: str
    path: str
    query: dict
    body: object
    authorization: str | None
    #: The common name in the client's certificate.
    user: str | None
    port: int


class ApiServer(ThreadingHTTPServer):
    """`answer(request)` may return a status, a body and headers in place of the usual ones, or block."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answer = lambda request: None
        self.objects = {"pods": {}, "nodes": {}, "configmaps": {}}
        self.history = []
        self.compacted = 0
        self.watches = []
        self.lock = threading.RLock()
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.end_watches()
        self.shutdown()
        self.server_close()

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):  # the client left, or was turned away
            connection = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with connection:
                super().finish_request(connection, address)

    def put(self, resource, item, kind="MODIFIED"):
        with self.lock:
            version = str(len(self.history) + 1)
            item = item | {"metadata": item["metadata"] | {"resourceVersion": version}}
            self.objects[resource][item["metadata"]["name"]] = item
            if kind == "DELETED":
                del self.objects[resource][item["metadata"]["name"]]
            self.history.append((resource, {"type": kind, "object": item}))
            self.tell(*self.history[-1])

    def delete(self, resource, name):
        self.put(resource, self.objects[resource][name], "DELETED")

    def tell(self, resource, event):
        for watched, events in self.watches:
            if watched == resource:
                events.put(event)

    def end_watches(self):
        with self.lock:
            while self.watches:
                self.watches.pop()[1].put(None)

    def writes(self, suffix):
        return [request for request in self.requests if request.method != "GET" and suffix in request.path]

    def reads(self, resource="pods"):
        return [each for each in self.requests if each.method == "GET" and each.path.endswith(resource)]

    def lists(self, resource="pods"):
        return [request for request in self.reads(resource) if "watch" not in request.query]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        certificate = self.connection.getpeercert() if server.tls else None
        request = Request(
            self.command,
            url.path,
            dict(parse_qsl(url.query)),
            json.loads(data or "null"),
            self.headers.get("Authorization"),
            certificate["subject"][-1][0][1] if certificate else None,
            self.client_address[1],
        )
        answer = server.answer(request)
        resource = url.path.rpartition("/")[2]
        if answer or request.method != "GET":
            server.requests.append(request)
            self._reply(*answer or (200, {}))
        elif "watch" in request.query:
            self._watch(request, resource)
        else:
            with server.lock:
                server.requests.append(request)
                items, version = list(server.objects[resource].values()), str(len(server.history))
            self._reply(200, {"metadata": {"resourceVersion": version}, "items": items})

    do_POST = do_PATCH = do_GET

    def _reply(self, status, body, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _watch(self, request, resource):
        server, events = self.server, queue.Queue()
        since = int(request.query["resourceVersion"])
        with server.lock:
            if since < server.compacted:
                events.put({"type": "ERROR", "object": {"code": 410, "message": "too old"}})
            for changed, event in server.history[since:]:
                if changed == resource:
                    events.put(event)
            server.watches.append((resource, events))
            server.requests.append(request)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while event := events.get():
            line = json.dumps(event, ensure_ascii=False).encode() + b"\n"
            for part in (line[:10], line[10:]):  # chunks needn't end where lines do
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")
