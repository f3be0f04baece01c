"""The daemon and its sockets."""

import shlex
import stat
from collections.abc import Iterator

from criproxy.doctor.findings import Finding
from criproxy.doctor.sockets import Socket
from criproxy.doctor.survey import Survey

_LOG = "`journalctl -u criproxy`"
_RESTART = "`systemctl restart criproxy`"
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def daemon(survey: Survey) -> Iterator[Finding]:
    admin, status, proxy = survey.daemon.admin, survey.daemon.status, survey.proxy
    if admin.is_forbidden:
        yield Finding("daemon", "error", f"no permission to use {admin.path}", "run this as root")
    elif status is None:
        cure = f"{_RESTART}, and read {_LOG}; or name the daemon's --admin-socket"
        yield Finding("daemon", "error", f"no criproxy answers at {admin.path}: {admin.problem}", cure)
    elif proxy.problem and (not proxy.is_listening or status.runtime.reachable):
        message = f"criproxy runs, but doesn't serve {proxy.path}: {proxy.problem}"
        yield Finding("daemon", "error", message, _RESTART)
    else:
        yield Finding("daemon", "ok", f"criproxy {status.version} answers at {admin.path}")
    for warning in status.warnings if status else ():
        if status and status.policies.error and status.policies.error in warning:
            yield Finding(
                "policies", "error", warning, "correct them; `criproxy policy check PATH` tests a fix"
            )
        else:
            problem, _, cure = (warning if "; " in warning else f"{warning}; read {_LOG}").rpartition("; ")
            yield Finding("status", "warning", problem, cure)


def bypass(survey: Survey) -> Iterator[Finding]:
    admin, proxy = survey.daemon.admin, survey.proxy
    if survey.is_bypassed:
        yield Finding(
            "bypass",
            "error",
            f"the fail-open bypass is active: {proxy.path} is a plain relay, and no policy applies",
            f"mend what {_LOG} shows; criproxy then takes over by itself, or at once on {_RESTART}",
        )
    elif any(other and other.real_path == proxy.real_path for other in (survey.runtime, survey.images)):
        yield Finding(
            "bypass",
            "error",
            f"{proxy.path} leads straight to the runtime, and a kubelet that follows it never comes back",
            "remove the link, restart criproxy, and then restart the kubelet",
        )
    elif proxy.is_listening and not admin.is_forbidden and proxy.listener_pid != admin.listener_pid:
        yield Finding(
            "bypass",
            "error",
            f"{proxy.path} is served by another process than the criproxy at {admin.path}",
            "stop that process and restart criproxy; or, if it is a criproxy, name its --admin-socket",
        )
    elif proxy.is_listening:
        yield Finding("bypass", "ok", f"criproxy itself serves {proxy.path}")


def permissions(survey: Survey) -> Iterator[Finding]:
    ours = [socket for socket in (survey.proxy, survey.daemon.admin) if socket.access]
    problems = dict.fromkeys(finding for socket in ours for finding in _exposure(socket))
    process, access = survey.kubelet and survey.kubelet.process, survey.proxy.access
    if process and access and process.uid not in (0, access.owner) and not access.mode & _OTHERS_WRITE:
        message = f"the kubelet, as user {process.uid}, can't open {survey.proxy.path} of user {access.owner}"
        yield Finding("socket-permissions", "error", message, "run criproxy as the kubelet's user")
    elif ours and not problems:
        yield Finding("socket-permissions", "ok", "criproxy's sockets are their owner's alone")
    yield from problems
    if (runtime := survey.runtime) and runtime.access and runtime.access.mode & stat.S_IWOTH:
        message = f"anyone can go around the proxy: {runtime.path} has mode {runtime.access.mode:04o}"
        yield Finding(
            "socket-permissions", "warning", message, f"`chmod o= {shlex.quote(str(runtime.path))}`"
        )


def _exposure(socket: Socket) -> Iterator[Finding]:
    if socket.access and socket.access.mode & _OTHERS_WRITE:
        yield Finding(
            "socket-permissions",
            "error",
            f"{socket.path} has mode {socket.access.mode:04o}, so others can control the node's pods",
            f"`chmod 600 {shlex.quote(str(socket.path))}`",
        )
    folder, access = socket.real_path.parent, socket.folder_access
    if access and access.mode & _OTHERS_WRITE and not access.mode & stat.S_ISVTX:
        yield Finding(
            "socket-permissions",
            "error",
            f"{folder} has mode {access.mode:04o}, so others can put their own socket in criproxy's place",
            f"`chmod go-w {shlex.quote(str(folder))}`",
        )


def faults(survey: Survey) -> Iterator[Finding]:
    if survey.setup.enable_faults:
        yield Finding(
            "faults",
            "warning",
            "fault injection is enabled, so a policy or the admin socket can fail any call",
            "unless this is a test node, restart criproxy without --enable-faults (CRIPROXY_ENABLE_FAULTS)",
        )
    elif survey.daemon.status:
        yield Finding("faults", "ok", "fault injection is off")
