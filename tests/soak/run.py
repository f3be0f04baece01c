"""The run: proxies are killed for the first part, and then one process lives through all the other trouble.

A process that is killed takes its leaks with it, so only that long stretch can show them.
"""

import json
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from criproxy.client import Client
from tests.soak import policies, usage
from tests.soak.lanes import Diary, Lane, Turn, run_lanes
from tests.soak.small import with_small_histories
from tests.soak.subscribers import Subscribers
from tests.soak.troubles import Troubles
from tests.soak.usage import Usage
from tests.soak.workload import Workload
from tests.waiting import wait_for

KILLING_SHARE = 0.4
#: The kubelet's back-off between two pulls grows to five minutes.
CONVERGE_SECONDS = 360
RELEASE_SECONDS = 60


@dataclass
class Report:
    facts: dict = field(default_factory=dict)
    problems: list = field(default_factory=list)

    def __str__(self):
        lines = [f"{name:<14}{text}" for name, text in self.facts.items()]
        return "\n".join(lines + ([f"PROBLEM       {problem}" for problem in self.problems] or ["clean"]))


def _settle(complaints, timeout):
    """Wait until there are none, and return those that remain."""
    with suppress(TimeoutError):
        wait_for(lambda: not complaints(), timeout=timeout)
        return []
    return complaints()


def _listed(counts):
    return ", ".join(f"{count} {what}" for what, count in sorted(counts.items())) or "none"


class Soak:
    def __init__(self, node, seed, evented=False):
        self.diary = Diary()
        self._node, self._seed, self._evented = node, seed, evented
        self._report = Report()
        self._samples = []
        self._workload = Workload(node)
        self.proxy = node.start_proxy("--enable-faults", policies=policies.LENIENT, kube=True)
        self.proxy.stop()
        with_small_histories(self.proxy).start()

    def run(self, seconds):
        node, report = self._node, self._report
        kubelet = "evented" if self._evented else "polling"
        report.facts["run"] = (
            f"{seconds:g} s, seed {self._seed}, containerd {node.runtime}, {kubelet} kubelet"
        )
        node.start_kubelet(self.proxy.endpoint)
        with Subscribers(self.proxy) as subscribers, Client(self.proxy.admin_socket) as client:
            before = self._warm_up()
            troubles = Troubles(node, self.proxy, client)
            lanes = [
                Lane(self._workload.churn, 1),
                Lane(self._workload.observe, 0.5),
                Lane(troubles.end_containerd, 45),
                Lane(troubles.end_apiserver, 90),
                Lane(troubles.rewrite_policies, 5),
                Lane(troubles.change_pool, 10),
                Lane(troubles.remove_kept_image, 10),
                Lane(troubles.freeze_registry, 30),
                Lane(troubles.limit_rate, 90),
                Lane(troubles.inject_fault, 8),
                Lane(troubles.cancel_pull, 30),
                Lane(subscribers.stall, 5),
            ]
            killing = [*lanes, Lane(troubles.end_proxy, min(15, seconds / 15))]
            run_lanes(killing, seconds * KILLING_SHARE, f"{self._seed}/killing", self.diary)
            if self._evented:  # not sooner: the first end of a proxy would send it back to polling
                node.start_kubelet(self.proxy.endpoint, config={"featureGates": {"EventedPLEG": True}})
            older_pods = self._pod_names()
            stretch = [*lanes, Lane(self._sample, 1)]
            run_lanes(stretch, seconds * (1 - KILLING_SHARE), f"{self._seed}/stretch", self.diary)

            report.facts["done"] = _listed(self.diary.counts())
            report.problems += [f"SIGTERM gave exit status {s}" for s in troubles.exit_statuses if s != 0]
            report.problems += usage.memory_growth(
                [sample.heap_mib for sample in self._samples],
                is_warm=seconds * (1 - KILLING_SHARE) > usage.WARM_SECONDS,
            )
            self._check_pods()
            self._check_events(subscribers, older_pods)
            self._check_starts(older_pods)
            self._check_leaks(before)
        self._check_log()
        return report

    def keep_logs(self, folder):
        shutil.copytree(self._node.namespaces.logs, folder, dirs_exist_ok=True)
        shutil.copy(self.proxy.log_path, folder)
        (folder / "diary.log").write_text(str(self.diary))
        (folder / "usage.log").write_text("".join(f"{sample}\n" for sample in self._samples))

    def _pod_names(self):
        return {detail for _, what, detail in self.diary.lines if what == "pods created"}

    def _sample(self, _turn):
        self._samples.append(Usage.of(self._node, self.proxy))

    def _warm_up(self):
        """What a proxy holds on an empty node, once it has seen a pod."""
        self._workload.create(Turn(self._seed, threading.Event(), self.diary))
        wait_for(lambda: not self._workload.unconverged(), "the first pod", CONVERGE_SECONDS)
        self._empty_node()
        looks = [Usage.of(self._node, self.proxy) for _ in range(20)]
        # A call in flight adds tasks, and one that is just arriving has taken one away.
        return sorted(looks, key=lambda look: look.tasks)[len(looks) // 2]

    def _empty_node(self):
        self._workload.wanted.clear()
        self._node.delete_all_pods(CONVERGE_SECONDS)

    def _check_pods(self):
        workload, began = self._workload, time.monotonic()
        self.proxy.write_policy(policies.LENIENT)
        self.proxy.client.faults.reset()
        self._report.problems += _settle(workload.unconverged, CONVERGE_SECONDS) + workload.restarted()
        self._report.facts["pods"] = (
            f"{len(workload.wanted)} left, settled in {time.monotonic() - began:.0f} s; "
            f"{len(workload.ran)} containers ran, {len(workload.restarted())} of them restarted, "
            f"{len(workload.false_starts)} needed a second start"
        )

    def _check_events(self, subscribers, older_pods):
        ran = {
            container_id.partition("://")[2]: f"{pod}/{container}"
            for (pod, container), ids in self._workload.ran.items()
            for container_id in ids
            if pod not in older_pods
        }

        def unheard():
            return [f"no event said that {ran[key]} started" for key in ran.keys() - subscribers.started]

        self._report.problems += (missed := _settle(unheard, RELEASE_SECONDS))
        self._report.facts["events"] = (
            f"{subscribers.events} read; {len(ran) - len(missed)} of the long stretch's {len(ran)} starts"
        )

    def _check_starts(self, older_pods):
        ran = {pod for pod, _ in self._workload.ran} - older_pods
        starts = {pod: start for pod in ran for start in self.proxy.client.starts.slowest(pod=pod)}
        self._report.problems += [f"the start of {pod} wasn't kept" for pod in ran - starts.keys()]
        for pod, start in starts.items():
            if abs(sum(phase.seconds for phase in start.phases) - start.total_seconds) > 0.05:
                self._report.problems.append(f"the phases of {pod} don't add up: {start}")
        self._report.facts["starts"] = f"{len(starts)} explained"

    def _check_leaks(self, before):
        node, proxy, report = self._node, self.proxy, self._report
        self._empty_node()
        if self._evented:
            node.start_kubelet(proxy.endpoint)  # as it was when `before` was measured
        looks = []

        def leaks():
            looks.append(Usage.of(node, proxy))
            return looks[-1].leaks_since(before) + usage.still_held(node, proxy)

        report.problems += _settle(leaks, RELEASE_SECONDS)
        report.facts["leases"] = f"{len(usage.leases(node))} kept for retries"
        report.facts["one process"] = (
            "empty node before | medians of the long stretch's quarters | empty after"
        )
        for what in ("tasks", "descriptors", "threads", "rss_mib", "heap_mib"):
            during = " ".join(
                f"{value:.4g}" for value in usage.quarters([getattr(s, what) for s in self._samples])
            )
            report.facts[f"  {what}"] = (
                f"{getattr(before, what):.4g} | {during} | {getattr(looks[-1], what):.4g}"
            )

    def _check_log(self):
        """Anything but a notice is a traceback, or a library that complains of how we use it."""
        events, odd = Counter(), Counter()
        for line in self.proxy.log_path.read_text().splitlines():
            try:
                event = (entry := json.loads(line))["event"]
            except ValueError:
                odd[line] += 1
                continue
            events[event] += 1
            if event in ("feature.crashed", "library.message"):
                odd[str(entry | {"timestamp": ""})] += 1
        self._report.facts["log"] = _listed(events)
        self._report.problems += [f"logged {count} times: {line}" for line, count in odd.most_common(20)]
