"""What one proxy process holds: tasks, descriptors, threads, memory, slots and leases."""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path

from criproxy.runtimes.containerd.leases import OWNER_LABEL
from tests.scraping import total

#: The pool of connections to the API server may be fuller than before.
SPARE_DESCRIPTORS = 4
#: Pools make their threads on first use: asyncio's, four for credentials, and one for each of three stores.
SPARE_THREADS = min(32, os.cpu_count() + 4) + 4 + 3
#: From the third quarter of the long stretch to the last. The histories are small, and full by then.
MAX_GROWTH_MIB = 2.0
#: A younger process may still do something for the first time, which costs once.
WARM_SECONDS = 300
MAX_WARMING_GROWTH_MIB = 10.0
GAUGES_AT_REST = (
    "criproxy_pulls_in_flight",
    "criproxy_pulls_queued",
    "criproxy_pulls_paused",
    "criproxy_kube_writes_queued",
    "criproxy_kube_pods",
    "criproxy_event_lag_events",
)


def _status(pid):
    return dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def heap_mib(pid):
    return int(_status(pid)["RssAnon"].split()[0]) / 1024


@dataclass(frozen=True)
class Usage:
    tasks: int
    descriptors: int
    threads: int
    rss_mib: float
    #: The part of that which isn't mapped files. Libraries are paged in whenever they are first used.
    heap_mib: float

    @classmethod
    def of(cls, node, proxy):
        page = node.proxy_get(proxy)
        status = _status(proxy.pid)
        return cls(
            tasks=int(total(page, "criproxy_tasks")),
            descriptors=int(total(page, "process_open_fds")),
            threads=int(status["Threads"]),
            rss_mib=int(status["VmRSS"].split()[0]) / 1024,
            heap_mib=heap_mib(proxy.pid),
        )

    def leaks_since(self, before):
        spares = {"tasks": 0, "descriptors": SPARE_DESCRIPTORS, "threads": SPARE_THREADS}
        return [
            f"{getattr(self, what)} {what} on the empty node, and {getattr(before, what)} before the run"
            for what, spare in spares.items()
            if getattr(self, what) > getattr(before, what) + spare
        ]


def quarters(values):
    """The median of each quarter."""
    return [statistics.median(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)]


def memory_growth(samples_mib, is_warm):
    *_, third, last = quarters(samples_mib)
    limit = MAX_GROWTH_MIB if is_warm else MAX_WARMING_GROWTH_MIB
    return [f"the heap grew from {third:.1f} to {last:.1f} MiB"] if last - third > limit else []


def leases(node):
    return [line.split()[0] for line in node.ctr("leases", "list").splitlines() if OWNER_LABEL in line]


def still_held(node, proxy):
    """What an empty node shouldn't have. Leases of failed pulls are kept a while, for them to resume."""
    page, pulls = node.proxy_get(proxy), proxy.client.status().features["pulls"]
    held = [f"{gauge} is {value:g}" for gauge in GAUGES_AT_REST if (value := total(page, gauge))]
    if pulls["callers"]:
        held.append(f"{pulls['callers']:g} calls wait for pulls")
    if len(found := leases(node)) > pulls["keptLeases"]:
        held.append(f"the proxy knows of {pulls['keptLeases']:g} leases, and containerd has {found}")
    return held
