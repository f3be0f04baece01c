import os
import time
from pathlib import Path

import pytest

from criproxy.core.errors import UserError
from criproxy.node.processes import find_kubelet, read_process


def add_process(node, pid, name="kubelet", namespaces=1, state="S"):
    node.write("/proc/stat", "cpu 0\nbtime 1000\n")
    node.write(f"/proc/{pid}/status", f"Name:\t{name}\nState:\t{state} (x)\nNSpid:" + f"\t{pid}" * namespaces)
    node.write(f"/proc/{pid}/cmdline", f"{name}\0--v=2\0")
    node.write(f"/proc/{pid}/stat", f"{pid} (a) b) {state}" + " 0" * 30)
    node.write(f"/proc/{pid}/ns/mnt", "")
    for link in ("cwd", "root"):
        node.path(f"/proc/{pid}/{link}").symlink_to(node.root)


def test_only_the_nodes_own_living_kubelet_is_found(node):
    add_process(node, 10, "kubelet-helper")
    add_process(node, 11, namespaces=2)
    add_process(node, 12, state="Z")
    assert find_kubelet(node.root / "proc") is None
    add_process(node, 13)
    found = find_kubelet(node.root / "proc")
    assert (found.pid, found.arguments, found.root) == (13, ("--v=2",), node.root / "proc/13/root")


def test_it_never_guesses_between_two(node):
    add_process(node, 10)
    add_process(node, 11)
    finding = node.doctor().of("kubelet")
    assert (finding["message"], finding["cure"]) == (
        "several kubelets are running (10, 11)",
        "choose one with --kubelet-pid",
    )


def test_a_real_process():
    process = read_process(Path("/proc"), os.getpid())
    assert (process.root, process.working_folder, process.uid) == (Path("/"), Path.cwd(), os.geteuid())
    assert time.time() - 86400 < process.started_at < time.time() + 1


def test_a_pid_that_names_nothing(node):
    with pytest.raises(UserError, match="there is no process 5"):
        read_process(node.root / "proc", 5)
