"""`criproxy` in the image. In the chart's pod, every command but `agent` is the node's own criproxy."""

import os
import sys
from pathlib import Path

from criproxy.cli.main import main as run_here
from criproxy.fleet.host import ENVIRONMENT, ROOT_VARIABLE
from criproxy.node.root import Root
from criproxy.service.installed import installed_setup


def main() -> None:
    folder = os.environ.get(ROOT_VARIABLE)
    if folder and sys.argv[1:2] != ["agent"]:
        daemon = installed_setup(root := Root(Path(folder)))
        if daemon.python and root.locate(daemon.python).exists():
            socket = {"CRIPROXY_ADMIN_SOCKET": str(daemon.admin_socket)} if daemon.admin_socket else {}
            terminal = {name: os.environ[name] for name in ("TERM", "COLUMNS") if name in os.environ}
            os.chroot(folder)
            os.chdir("/")
            command = [str(daemon.python), "-P", "-m", "criproxy", *sys.argv[1:]]
            os.execve(command[0], command, ENVIRONMENT | terminal | socket)
        if sys.argv[1:2] == ["doctor"]:  # it matters most where nothing could be installed
            sys.argv.insert(2, f"--root={folder}")
    run_here()
