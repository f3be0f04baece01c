"""How often pulls end over 5% and a second later than with no proxy, in random scenes on a simulated link.

    .venv/bin/python -m benchmarks.pull_model

The clock is virtual, so every machine gives the same figures.
"""

import argparse
import statistics

from tests.features.pulls.scheduling.scenes import excess_seconds, random_scene
from tests.features.pulls.scheduling.simulated_link import Run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(1000, 2000), metavar=("FIRST", "END"))
    ratios, misses = {False: [], True: []}, {False: [], True: []}
    for seed in range(*parser.parse_args().seeds):
        scene = random_scene(seed)
        ours, direct = Run(scene), Run(scene, scheduled=False)
        ratios[scene.shared_slots].append(ours.mean / direct.mean)
        if excess_seconds(ours, direct) > 0:
            misses[scene.shared_slots].append(max(ours.mean / direct.mean, ours.last / direct.last) - 1)
            print(
                f"seed {seed}: mean {ours.mean:.1f} s against {direct.mean:.1f},",
                f"last {ours.last:.1f} against {direct.last:.1f}",
            )
    for shared, title in ((False, "slots for each pull"), (True, "slots for the node")):
        print(
            f"{title}: {len(misses[shared])} of {len(ratios[shared])} scenes miss,",
            f"the worst is {max(misses[shared], default=0):.0%} later,",
            f"and the mean pull takes {statistics.fmean(ratios[shared] or [1]):.2f} of the time",
        )


if __name__ == "__main__":
    main()
