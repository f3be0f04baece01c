"""A kubeconfig and the files that it names, turned into an HTTP client. Everything here blocks."""

import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import httpx2
import msgspec
import yaml
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster
from lightkube.config.models import User

from criproxy import __version__
from criproxy.core.errors import UserError
from criproxy.core.text import safe

MAX_KUBECONFIG_BYTES = 1 << 20

Stamp = tuple[tuple[int, ...] | None, ...]


@dataclass(frozen=True)
class Credentials:
    server: str
    http: httpx2.AsyncClient
    files: tuple[Path, ...]
    #: Taken before the files were read, so that no change can slip between.
    stamp: Stamp

    def are_current(self) -> bool:
        return _stamp(self.files) == self.stamp


def load(path: Path) -> Credentials:
    """Raises UserError, whose text never quotes the files: they hold keys."""
    try:
        own_stamp = _stamp([path])
        config = _parse(path)
        user = config.user or User()
        named = (config.cluster.certificate_auth, user.client_cert, user.client_key, user.token_file)
        files = [Path(config.abs_file(name)) for name in named if name]
        stamp = _stamp(files)
        if None in stamp:
            raise ConfigError(f"it names {files[stamp.index(None)]}, which can't be found")
        if user.token_file:
            user.token_file = str(files[-1])
        tls = verify_cluster(config.cluster, user, config.abs_file, trust_env=False)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' authorities lack a key identifier
        http = httpx2.AsyncClient(
            base_url=config.cluster.server,
            verify=tls,
            auth=user_auth(user),
            headers={"User-Agent": f"criproxy/{__version__}", "Accept": "application/json"},
            timeout=None,
            trust_env=False,
        )
        return Credentials(safe(config.cluster.server), http, (path, *files), own_stamp + stamp)
    except ssl.SSLError as error:
        cause = f"a certificate or key is damaged ({error.reason or 'not PEM'})"
    except OSError as error:
        cause = error.strerror or type(error).__name__
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = "it isn't YAML" + (f" at line {mark.line + 1}" if mark else "")
    except (ConfigError, msgspec.ValidationError) as error:
        cause = str(error)
    except (LookupError, TypeError, AttributeError, ValueError, httpx2.InvalidURL):
        cause = "it lacks a valid cluster, user or context"
    raise UserError(safe(f"can't use the kubeconfig {path}: {cause}"))


def _parse(path: Path) -> SingleConfig:
    if path.stat().st_size > MAX_KUBECONFIG_BYTES or not path.is_file():
        raise ConfigError("it isn't a file of at most 1 MiB")
    document = yaml.safe_load(path.read_bytes())
    # The library would fall back on a port of this host, and hand our credentials to whoever is there.
    for cluster in document["clusters"]:
        cluster["cluster"].setdefault("server", "")
    config = KubeConfig.from_dict(document, path.absolute()).get()
    if config is None or not config.cluster.server.startswith(("https://", "http://")):
        raise ConfigError("its cluster has no server; write server: https://HOST:PORT")
    return config


def _stamp(files: Iterable[Path]) -> Stamp:
    """Changes when a file is rewritten, or when a symlink is pointed at another."""
    return tuple(map(_identity, files))


def _identity(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size
