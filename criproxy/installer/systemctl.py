"""The running systemd."""

import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from criproxy.core.errors import UserError
from criproxy.node.units import Line

RUNTIME_UNITS = Path("/run/systemd/system")
_CHECK_UNIT = "criproxy-check.service"
_TIMEOUT_SECONDS = 300
#: What makes a unit a daemon. The rest is the environment and the sandbox, and the check shares it.
_LIFE_CYCLE = ("Exec", "Type", "Sockets", "Restart", "Watchdog", "Timeout", "Standard", "RuntimeMax")


def is_running() -> bool:
    return RUNTIME_UNITS.is_dir()


def systemctl(*arguments: str) -> str:
    command = ["systemctl", "--no-ask-password", *arguments]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"can't run systemctl {' '.join(arguments)}: {error}") from error
    if result.returncode:
        raise UserError(f"systemctl {' '.join(arguments)} failed: {result.stderr.strip()}")
    return result.stdout


def show(unit: str, name: str) -> str:
    return systemctl("show", f"--property={name}", "--value", unit).strip()


def is_stopped(unit: str) -> bool:
    return show(unit, "ActiveState") in ("inactive", "failed")


def stop(*units: str) -> None:
    """Those that exist. A failed one would stay listed after its file is gone, so that is reset."""
    for unit in units:
        if not is_stopped(unit):
            systemctl("stop", unit)
        if show(unit, "ActiveState") == "failed":
            systemctl("reset-failed", unit)


def main_command(unit: str) -> list[str]:
    """The words of the unit's process. Empty if none runs."""
    with suppress(OSError):
        return Path(f"/proc/{show(unit, 'MainPID')}/cmdline").read_text(errors="replace").split("\0")[:-1]
    return []


def run_like(service: Sequence[Line], command: str) -> tuple[bool, str]:
    """Run a command with a service's environment and sandbox. Whether it succeeded, and what it printed."""
    unit, output = RUNTIME_UNITS / _CHECK_UNIT, RUNTIME_UNITS / ".criproxy-check.out"
    lines = [
        "[Unit]\nDescription=Check a new criproxy before it replaces the old\n[Service]",
        *(f"{line.key}={line.value}" for line in service if not line.key.startswith(_LIFE_CYCLE)),
        *(f"{line.key}={line.value}" for line in service if line.key == "ExecStartPre"),
        f"Type=oneshot\nTimeoutStartSec=120s\nStandardOutput=file:{output}\nExecStart={command}\n",
    ]
    with ExitStack() as stack:
        try:
            for path, text in ((output, ""), (unit, "\n".join(lines))):
                path.write_text(text)
                stack.callback(path.unlink, missing_ok=True)
        except OSError as error:
            raise UserError(f"can't write {error.filename}: {error.strerror}; run this as root") from error
        systemctl("daemon-reload")
        try:
            systemctl("start", _CHECK_UNIT)
        except UserError as error:
            with suppress(UserError):
                systemctl("reset-failed", _CHECK_UNIT)
            return False, output.read_text(errors="replace").strip() or str(error)
        return True, output.read_text(errors="replace").strip()
