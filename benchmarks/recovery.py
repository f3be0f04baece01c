"""How long the kubelet is without an answer, under a real systemd with the shipped units. Needs root.

Each time runs from the mishap to a good call on a new connection, before the simulated runtime. The kubelet
adds its own wait before it reconnects. The ratio is to a plain `criproxy serve` start in the same run.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median

import grpc

from benchmarks.features_on import POLICIES
from benchmarks.startup import first_call
from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime
from tests.real.systemd import Installation, Systemd, machine, steady_caller, why_no_systemd

POLL_SECONDS = 0.01
GIVE_UP_SECONDS = 60


def seconds_until(condition: Callable[[], object], since: float) -> float:
    while not condition():
        if time.monotonic() - since > GIVE_UP_SECONDS:
            raise TimeoutError(condition)
        time.sleep(POLL_SECONDS)
    return time.monotonic() - since


class Mishaps:
    def __init__(self, systemd: Systemd, runtime: SimulatedRuntime) -> None:
        self.systemd, self.runtime = systemd, runtime
        self.installation = Installation(systemd.dir / "environment")
        systemd.write("/etc/criproxy/policies.d/policy.yaml", POLICIES)
        systemd.criproxy("install", "--runtime-endpoint", runtime.endpoint, python=self.installation.python)

    def answers(self) -> bool:
        with suppress(grpc.RpcError), FakeKubelet(self.systemd.listen) as kubelet:
            return bool(kubelet.call("Version", timeout=5))
        return False

    def proxied(self) -> bool:
        return self.systemd.is_proxied() and self.answers()

    def bypassed(self) -> bool:
        return self.systemd.is_bypassed() and self.answers()

    def kill(self) -> float:
        """Returns the moment just before the signal, once the daemon is dead."""
        self.systemd.wait_for_proxy()
        since = time.monotonic()
        self.systemd.crash()
        seconds_until(lambda: not self.systemd.is_proxied(), since)
        return since

    def round(self) -> dict[str, float]:
        times = {"crash to proxy": seconds_until(self.proxied, self.kill())}
        seconds_until(self.proxied, self.kill())
        times["third crash to bypass"] = seconds_until(self.bypassed, self.kill())
        # Only the clean stop of a running daemon ends the series of crashes.
        seconds_until(lambda: self.systemd.show("SubState") == "running", time.monotonic())
        self.systemd.systemctl("restart", "criproxy")

        self.installation.lose_packages()
        times["broken environment to bypass"] = seconds_until(self.bypassed, self.kill())
        self.installation.repair()  # just after a failed start, so this is the longest wait
        times["repair to proxy"] = seconds_until(self.proxied, time.monotonic())
        self.systemd.wait_for_proxy()

        times["longest call in an upgrade"] = self.longest_call_in_upgrade()
        self.runtime.stop()
        time.sleep(3)  # for the reconnection's back-off to grow, if it would
        self.runtime.start()
        times["runtime's return to good call"] = seconds_until(self.answers, time.monotonic())

        since = time.monotonic()
        self.systemd.systemctl("stop", "criproxy")
        times["systemctl stop to bypass"] = seconds_until(self.bypassed, since)
        self.systemd.systemctl("start", "criproxy")
        return times

    def longest_call_in_upgrade(self) -> float:
        with steady_caller(self.systemd.listen) as calls:
            self.systemd.criproxy("upgrade", python=self.installation.python)
        print(f"{len(calls.failures)} of {calls.count} calls failed in an upgrade, with no retries")
        return calls.longest_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    count = parser.parse_args().rounds
    if reason := why_no_systemd():
        parser.error(reason)
    with machine() as systemd, SimulatedRuntime(systemd.dir / "runtime.sock") as runtime:
        mishaps = Mishaps(systemd, runtime)
        start = first_call(Daemon(systemd.dir / "plain", runtime.endpoint, policies=POLICIES))
        rounds = [{"plain start": start(), **mishaps.round()} for _ in range(count)]
    plain = median(times["plain start"] for times in rounds)
    print(f"{'':32}{'median':>8}{'longest':>9}{'ratio':>7}")
    for name in rounds[0]:
        seconds = [times[name] for times in rounds]
        print(f"{name:32}{median(seconds):6.2f} s{max(seconds):7.2f} s{median(seconds) / plain:7.2f}")


if __name__ == "__main__":
    main()
