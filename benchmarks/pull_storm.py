"""How soon a storm of pods is Ready on a real node: under each kubelet setting, and through criproxy.

    sudo .venv/bin/python -m benchmarks.pull_storm

Each round of each row gets a new node and a new daemon with no policy. The times are from a pod's creation
until the API server first shows it Ready. The first baseline is the kubelet with parallel pulls, `unlimited`.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

from benchmarks import storm_chart
from benchmarks.pull_cases import IMAGE_CACHE, RUNTIMES, SCENES, prepare_images
from tests.real.harness import CONTAINERD_VERSIONS, THIRD_REGISTRY, Node, why_unavailable

CASES = ("storm", "equal", "unthrottled")
POLL_SECONDS = 0.1
GIVE_UP_SECONDS = 600
PROXY = "criproxy"
#: What each row changes in the kubelet's configuration. None is the kubelet's own default.
SETTINGS = {
    "unlimited": {},
    "default": {"serializeImagePulls": None, "registryPullQPS": None},
    **{f"parallel-{count}": {"maxParallelImagePulls": count} for count in (2, 3, 5)},
    PROXY: {},
}


@dataclass(frozen=True)
class Outcome:
    #: From each pod's creation, by name.
    ready_seconds: dict[str, float]
    #: From the first pod's creation.
    last_seconds: float
    fetched_mib: float

    @property
    def mean_seconds(self):
        return statistics.fmean(self.ready_seconds.values())


def is_ready(pod):
    return any((c["type"], c["status"]) == ("Ready", "True") for c in pod["status"].get("conditions", []))


def measure(case, setting, containerd, verbose):
    with Node(containerd, image_cache=IMAGE_CACHE) as node:
        images = dict(zip(case.pulls, case.push_images(node.push_image), strict=True))
        proxy = node.start_proxy(kube=True) if setting == PROXY else None
        node.start_kubelet(proxy and proxy.endpoint, config=SETTINGS[setting])
        node.run_pod("warm-up", node.push_image("warm-up", [1], registry=THIRD_REGISTRY))
        case.set_weather(node.link)

        created, ready, due = {}, {}, list(case.pulls)
        start = time.monotonic()
        while len(ready) < len(case.pulls):
            while due and time.monotonic() - start >= due[0].after_seconds:
                pod = due.pop(0)
                created[pod.name] = time.monotonic()
                node.create_pod(pod.name, images[pod])
            # Asking only for running pods keeps this poll's own cost low while the node is busiest.
            running = node.api.get("/api/v1/pods?fieldSelector=status.phase=Running&resourceVersion=0")
            now = time.monotonic()
            for name in created.keys() & {
                pod["metadata"]["name"] for pod in running["items"] if is_ready(pod)
            }:
                ready.setdefault(name, now)
            if now - start > GIVE_UP_SECONDS:
                raise SystemExit(f"{setting}: not Ready in time: {sorted(created.keys() - ready.keys())}")
            time.sleep(min([POLL_SECONDS, *(max(start + p.after_seconds - now, 0) for p in due)]))

        for line in proxy.logs() if proxy and verbose else ():
            if line["event"].startswith("pull"):
                print(
                    "   ", *(value for key, value in line.items() if key not in ("level", "pod", "registry"))
                )
        seconds = {name: ready[name] - at for name, at in created.items()}
        return Outcome(seconds, max(ready.values()) - start, node.link.bytes_sent() / 2**20)


def report(outcomes):
    """With several rounds, each figure is the median of its rounds."""
    means = {name: statistics.median(o.mean_seconds for o in rounds) for name, rounds in outcomes.items()}
    lasts = {name: statistics.median(o.last_seconds for o in rounds) for name, rounds in outcomes.items()}
    print(f"{'setting':12}{'mean s':>8}{'last s':>8}{'fetched MiB':>13}")
    for name, rounds in outcomes.items():
        fetched = statistics.median(outcome.fetched_mib for outcome in rounds)
        print(f"{name:12}{means[name]:8.1f}{lasts[name]:8.1f}{fetched:13.0f}")
    if PROXY in outcomes and (others := [name for name in outcomes if name != PROXY]):
        best, earliest = min(others, key=means.get), min(others, key=lasts.get)
        for name in dict.fromkeys(name for name in ("unlimited", best, "default") if name in outcomes):
            each = " ".join(f"{means[name] / outcome.mean_seconds:.2f}" for outcome in outcomes[PROXY])
            label = f"{name}, the best setting" if name == best else name
            print(f"mean: {means[name] / means[PROXY]:.2f} times as fast as {label}; by round {each}")
        later = lasts[PROXY] / lasts[earliest] - 1
        each = " ".join(f"{outcome.last_seconds / lasts[earliest] - 1:+.1%}" for outcome in outcomes[PROXY])
        print(f"last pod: {later:+.1%} against the earliest ({earliest}); by round {each}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--containerd", action="append", choices=CONTAINERD_VERSIONS, help=f"default: {RUNTIMES}"
    )
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated; default: storm")
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="may be repeated; default: all")
    parser.add_argument("--rounds", type=int, default=1, help="how often to measure each row")
    parser.add_argument("--baseline-rounds", type=int, help="fewer rounds for the rows without criproxy")
    parser.add_argument("--verbose", action="store_true", help="print criproxy's log of the pulls")
    parser.add_argument("--chart", metavar="FILE", help="draw the first round of the last case there")
    options = parser.parse_args()
    baseline_rounds = options.rounds if options.baseline_rounds is None else options.baseline_rounds
    if min(options.rounds, baseline_rounds) < 1:
        parser.error("--rounds and --baseline-rounds must be at least 1")
    for containerd in options.containerd or RUNTIMES:
        if reason := why_unavailable(containerd):
            raise SystemExit(reason)
        for name in options.case or ["storm"]:
            prepare_images([SCENES[name]], IMAGE_CACHE)
            print(f"\n{name} on containerd {containerd}: {SCENES[name].title}", flush=True)
            outcomes = {setting: [] for setting in options.setting or SETTINGS}
            for number in range(options.rounds):
                for setting, rounds in outcomes.items():
                    if setting != PROXY and number >= baseline_rounds:
                        continue
                    rounds.append(outcome := measure(SCENES[name], setting, containerd, options.verbose))
                    each = " ".join(f"{seconds:.1f}" for seconds in outcome.ready_seconds.values())
                    print(f"  {setting}: mean {outcome.mean_seconds:.2f} s of {each}", flush=True)
            report(outcomes)
            if options.chart:
                firsts = {setting: rounds[0] for setting, rounds in outcomes.items()}
                storm_chart.draw(options.chart, SCENES[name], firsts)


if __name__ == "__main__":
    main()
