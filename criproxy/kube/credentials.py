"""Who we are to the API server, from a kubeconfig and the files that it names. Everything here blocks."""

import math
import os
import re
import ssl
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import httpx2
import msgspec

from criproxy.core.errors import UserError
from criproxy.core.programs import ProgramFailed, output_of
from criproxy.core.text import safe
from criproxy.kube.kubeconfig import PROXY_SCHEMES, Cluster, Plugin, Unusable, User, is_url, read_kubeconfig
from criproxy.node.proxies import PROXY_FILE, proxy_for, proxy_variables
from criproxy.node.root import Root

PLUGIN_SECONDS = 30.0
#: A plugin's credentials are renewed this long before they expire, and never more often than this.
RENEWAL_SECONDS = 30.0

ROOT = Root(Path("/"))

_FOR_PLUGINS = "client.authentication.k8s.io/exec"
_Stamp = tuple[tuple[int, ...] | None, ...]


class PluginFailed(UserError):
    """Trying again costs a process, and perhaps a cloud's quota."""


@dataclass(kw_only=True)
class Credentials:
    server: str
    tls: ssl.SSLContext | None
    tls_server_name: str | None
    proxy_url: str | None = field(repr=False)
    token: str = field(repr=False)
    files: tuple[Path, ...]
    #: Taken before the files were read, so that no change can slip between.
    stamp: _Stamp
    #: Both in epoch seconds, and infinite unless a plugin gave the credentials.
    renew_at: float = math.inf
    earliest_renewal: float = math.inf

    @property
    def route(self) -> str:
        """The server, and the proxy without its password."""
        if not self.proxy_url:
            return self.server
        return f"{self.server} through the proxy {httpx2.URL(self.proxy_url).netloc.decode()}"

    def are_current(self) -> bool:
        return time.time() < max(self.renew_at, self.earliest_renewal) and _stamp(self.files) == self.stamp

    def were_rejected(self) -> None:
        self.renew_at = 0.0


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Issued


def load_credentials(path: Path, *, is_daemon: bool = False) -> Credentials:
    """Raises UserError."""
    try:
        return _load(path, is_daemon)
    except ssl.SSLError as error:
        cause = f"a certificate or key is damaged ({error.reason or 'not PEM'})"
    except OSError as error:
        cause = error.strerror or type(error).__name__
    except Unusable as error:
        cause = str(error)
    except ValueError:
        cause = "a path, certificate or token has bytes that don't belong there"
    raise UserError(safe(f"can't use the kubeconfig {path}: {cause}"))


def _load(path: Path, is_daemon: bool) -> Credentials:
    own_stamp = _stamp(own_files := [path, ROOT.locate(PROXY_FILE)])
    variables = proxy_variables(ROOT, is_daemon=is_daemon)
    cluster, user = read_kubeconfig(path)
    names = (cluster.certificate_authority, user.client_certificate, user.client_key, user.token_file)
    files = [path.parent / name for name in names if name]
    stamp = _stamp(files)
    for file in files:
        if not file.is_file():
            raise Unusable(f"it names {file}, and there is no such file")
    credentials = Credentials(
        server=cluster.server,
        tls=None,
        tls_server_name=cluster.tls_server_name or None,
        proxy_url=cluster.proxy_url or proxy_for(cluster.server, variables),
        token="",
        files=(*own_files, *files),
        stamp=own_stamp + stamp,
    )
    if credentials.proxy_url and not is_url(credentials.proxy_url, PROXY_SCHEMES, " "):
        raise Unusable("the proxy for its server has no valid host; check HTTPS_PROXY and NO_PROXY")
    if cluster.server.startswith("https:"):  # like kubectl, we send no secret in the clear
        credentials.tls = _trust(cluster, path.parent)
        _identify(credentials, credentials.tls, cluster, user, path.parent, variables)
    return credentials


def _trust(cluster: Cluster, folder: Path) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a cluster's authority may be an intermediate one
    if authority := _authority(cluster, folder):
        tls.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
    elif cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    else:
        return httpx2.create_ssl_context()  # the system's own authorities, wherever it keeps them
    return tls


def _identify(
    credentials: Credentials,
    tls: ssl.SSLContext,
    cluster: Cluster,
    user: User,
    folder: Path,
    proxies: Mapping[str, str],
) -> None:
    certificate = user.client_certificate_data or _read(folder, user.client_certificate)
    key = user.client_key_data or _read(folder, user.client_key)
    token = _read(folder, user.token_file).decode().strip() or user.token
    if user.exec and not (token or certificate):
        issued = _run_plugin(user.exec, cluster, folder, proxies)
        certificate, key = issued.client_certificate_data.encode(), issued.client_key_data.encode()
        token = issued.token
        credentials.earliest_renewal = time.time() + RENEWAL_SECONDS
        if issued.expiration_timestamp:
            credentials.renew_at = issued.expiration_timestamp.timestamp() - RENEWAL_SECONDS
    if not re.fullmatch(r"[!-~]*", token):
        raise Unusable("its token has a space or a character that isn't ASCII")
    credentials.token = token
    if certificate or user.client_certificate:
        # OpenSSL wants a file. This one has no name, and is on no disk.
        with tempfile.TemporaryFile(buffering=0, dir="/dev/shm") as pem:
            pem.write(certificate + b"\n" + key)
            tls.load_cert_chain(f"/proc/self/fd/{pem.fileno()}", password="")


def _run_plugin(plugin: Plugin, cluster: Cluster, folder: Path, proxies: Mapping[str, str]) -> _Issued:
    command = str(folder / plugin.command) if "/" in plugin.command else plugin.command
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, folder)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {**os.environ, **proxies, **{variable.name: variable.value for variable in plugin.env}}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    try:
        output = output_of([command, *plugin.args], variables, PLUGIN_SECONDS)
        return msgspec.json.decode(output, type=_ExecCredential).status
    except ProgramFailed as error:
        cause = str(error)
    except msgspec.MsgspecError:
        cause = "printed no ExecCredential"
    raise PluginFailed(safe(f"the kubeconfig's credential plugin {command} {cause}"))


def _cluster_info(cluster: Cluster, folder: Path) -> dict[str, object]:
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": _authority(cluster, folder),
        "proxy-url": cluster.proxy_url,
        "config": next((each.extension for each in cluster.extensions if each.name == _FOR_PLUGINS), None),
    }
    return {key: value for key, value in info.items() if value}


def _authority(cluster: Cluster, folder: Path) -> bytes:
    return bytes(cluster.certificate_authority_data) or _read(folder, cluster.certificate_authority)


def _read(folder: Path, name: str) -> bytes:
    return (folder / name).read_bytes() if name else b""


def _stamp(files: Iterable[Path]) -> _Stamp:
    """Changes when a file is rewritten, or when a symlink is pointed at another."""
    return tuple(map(_identity, files))


def _identity(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size
