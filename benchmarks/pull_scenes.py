"""Whether criproxy, with no policy, is ever worse than no proxy: the same pulls with and without it.

    sudo .venv/bin/python -m benchmarks.pull_scenes

Each run gets a new node with real containerd, and a new daemon that knows nothing of the registry. The calls
are sent in parallel. The mean is of each call's own time, and the last pull is timed from the scene's start.
The exit status is 1 if either is over 5% and a second later than direct, or a pull misses its scene's goal.

With --prefetch there is an API server too. Each pod is bound two seconds before its call, so its prefetch
has begun by then and has to be handed over.
"""

import argparse
import math
import multiprocessing
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.pull_cases import IMAGE_CACHE, RUNTIMES, SCENES, prepare_images
from criproxy.testing import FakeKubelet, FakePod
from tests.real.harness import CONTAINERD_VERSIONS, THIRD_REGISTRY, Node, why_unavailable
from tests.real.harness.images import MIB
from tests.waiting import wait_for

ALLOWED_RATIO, ALLOWED_SECONDS = 1.05, 1.0
BOUND_SECONDS = 2
STATIC_POD = {"kubernetes.io/config.source": "file"}
HEADING = """\
                                        mean s            last s       fetched MiB
scene            containerd   direct  criproxy  direct  criproxy  direct  criproxy  pauses  within"""


@dataclass(frozen=True)
class Outcome:
    #: The name and seconds of each pull that counts. One that failed, or didn't end, took for ever.
    pulls: list[tuple[str, float]]
    last_seconds: float
    fetched_mib: float
    pauses: int
    errors: list[str]

    @property
    def mean_seconds(self):
        return statistics.fmean(seconds for _, seconds in self.pulls)


class Call:
    def __init__(self, kubelet, pull, image, bound):
        metadata = bound.result()["metadata"] if bound else {"name": pull.name, "uid": None}
        pod = FakePod.named(
            metadata["name"], uid=metadata["uid"], annotations=STATIC_POD if pull.static_pod else None
        )
        self.pull, self.sent_at, self.ended_at, self.error = pull, time.monotonic(), math.inf, None
        kubelet.start_pull(str(image), pod=pod).add_done_callback(self._end)

    def _end(self, future):
        if future.cancelled():
            return
        if error := future.exception():
            self.error = f"{self.pull.name}: {error.details()}"
        else:
            self.ended_at = time.monotonic()

    @property
    def awaited(self):
        return not (self.pull.endless or self.error) and self.ended_at == math.inf


def wait_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def bind(node, name, image, moment):
    wait_until(moment)
    return node.create_pod(name, image)


def play(scene, containerd, proxied, options, log_path):
    with Node(containerd, image_cache=options.image_cache) as node, ThreadPoolExecutor(1) as binder:
        if options.prefetch:
            node.start_control_plane()
        images = dict(zip(scene.pulls, scene.push_images(node.push_image), strict=True))
        with FakeKubelet(node.runtime_endpoint) as kubelet:
            for image in {image for pull, image in images.items() if pull.present}:
                kubelet.pull(str(image))
        flags = ["--log-level=debug"] if log_path else []
        proxy = node.start_proxy(*flags, kube=options.prefetch) if proxied else None
        if proxy and options.prefetch:
            wait_for(lambda: proxy.client.status().features["kube"]["watchingPods"], "the pod watch")
        with FakeKubelet(proxy.endpoint if proxy else node.runtime_endpoint) as kubelet:
            # It has no new layer, and a registry of its own, so it tells nothing about the weather.
            kubelet.pull(str(node.push_image("warm-up", registry=THIRD_REGISTRY)))
            scene.set_weather(node.link)
            pulls = sorted(scene.pulls, key=lambda pull: pull.after_seconds)
            calls, begun = [], time.monotonic()
            start = begun + BOUND_SECONDS * options.prefetch
            bound = {
                pull: binder.submit(bind, node, f"pod-{number}", images[pull], begun + pull.after_seconds)
                for number, pull in enumerate(pulls)
                if options.prefetch and not pull.static_pod
            }
            for pull in pulls:
                wait_until(start + pull.after_seconds)
                calls.append(Call(kubelet, pull, images[pull], bound.get(pull)))
            while any(call.awaited for call in calls) and time.monotonic() - start < scene.give_up_seconds:
                time.sleep(0.1)
            counted = [call for call in calls if not call.pull.endless]
            outcome = Outcome(
                [(call.pull.name, call.ended_at - call.sent_at) for call in counted],
                max(call.ended_at for call in counted) - start,
                node.link.bytes_sent() / MIB,
                sum(pull.pauses for pull in proxy.client.pulls.list(recent=True)) if proxy else 0,
                [call.error for call in calls if call.error],
            )
            if proxy and log_path:
                shutil.copy(proxy.log_path, log_path)
            return outcome


def report(name, containerd, direct, proxied, each):
    """Print one row from the rounds of both sides, and say whether criproxy kept within the bound."""

    def medians(figure):
        return [statistics.median(getattr(one, figure) for one in side) for side in (direct, proxied)]

    def cells(pair, decimals):
        theirs, ours = ("never" if value == math.inf else f"{value:.{decimals}f}" for value in pair)
        return f"{theirs:>8}{ours:>10}"

    mean, last = medians("mean_seconds"), medians("last_seconds")
    within = all(ours < theirs * ALLOWED_RATIO + ALLOWED_SECONDS for theirs, ours in (mean, last))
    within = within and not any(outcome.errors for outcome in (*direct, *proxied))
    goals = []
    for pull in (pull for pull in SCENES[name].pulls if pull.share):
        theirs = statistics.median(dict(outcome.pulls)[pull.name] for outcome in direct)
        shares = [dict(outcome.pulls)[pull.name] / theirs for outcome in proxied]
        within = within and max(shares) <= pull.share
        took = ", ".join(f"{share:.0%}" for share in shares)
        goals.append(
            f"    {pull.name} took {took} of its direct {theirs:.1f} s; the goal is {pull.share:.0%}\n"
        )
    figures = f"{cells(mean, 1)}{cells(last, 1)}{cells(medians('fetched_mib'), 0)}{medians('pauses')[1]:8g}"
    print(f"{name:17}{containerd:11}{figures}  {'yes' if within else 'NO'}", flush=True)
    print(*goals, sep="", end="")
    for side, outcomes in (("direct", direct), ("criproxy", proxied)):
        for outcome in outcomes:
            times = [", ".join(f"{pull} {seconds:.1f}" for pull, seconds in outcome.pulls)] if each else []
            for line in times + outcome.errors:
                print(f"    {side:9}{line}", flush=True)
    return within


def compare(names, jobs, options):
    """Yields each row's verdict. The runs are in other processes, so that their links share no lock."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:

        def submit(name, containerd, number):
            log_path = options.logs and options.logs / f"{name}-{containerd}-{number}.log"
            return [
                pool.submit(play, SCENES[name], containerd, proxied, options, log_path)
                for proxied in (False, True)
            ]

        rows = {
            (name, containerd): [submit(name, containerd, n + 1) for n in range(options.rounds)]
            for name in names
            for containerd in options.containerd or RUNTIMES
        }
        try:
            for row, rounds in rows.items():
                direct, proxied = zip(*([run.result() for run in pair] for pair in rounds), strict=True)
                yield report(*row, direct, proxied, options.each)
        finally:
            pool.shutdown(cancel_futures=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="scenes:\n" + "\n".join(f"  {name:18}{scene.title}" for name, scene in SCENES.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("--scene", action="extend", nargs="+", choices=SCENES, metavar="NAME", help="default: all")
    add("--containerd", action="extend", nargs="+", choices=CONTAINERD_VERSIONS, help=f"default: {RUNTIMES}")
    add("--rounds", type=int, default=1, help="how often to play each; the figures are medians")
    add(
        "--jobs", type=int, default=1, help="runs at once, for a quick look; CPU-bound scenes still run alone"
    )
    add("--prefetch", action="store_true", help="bind each pod at an API server before its call")
    add("--each", action="store_true", help="print each pull's seconds")
    add("--logs", type=Path, metavar="FOLDER", help="keep criproxy's debug log of each run there")
    add("--image-cache", type=Path, default=IMAGE_CACHE, metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    for containerd in options.containerd or RUNTIMES:
        if reason := why_unavailable(containerd):
            raise SystemExit(reason)
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(options.scene or SCENES))
    prepare_images([SCENES[name] for name in names], options.image_cache)
    print(HEADING, flush=True)
    verdicts = [
        *compare([name for name in names if not SCENES[name].cpu_bound], options.jobs, options),
        *compare([name for name in names if SCENES[name].cpu_bound], 1, options),
    ]
    print(f"{sum(verdicts)} of {len(verdicts)} are within 5% and a second of direct")
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
