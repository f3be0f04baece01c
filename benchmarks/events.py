"""Container events: fan-out, the reconcile helper, and what making events costs.

python -m benchmarks.events [fanout] [reconcile] [making] [crash] [--seconds N]

`crash` needs root and the real node of the tests, so it runs only when named.
"""

import argparse

from benchmarks import events_fanout, events_making, events_reconcile

PARTS = {
    "fanout": events_fanout.run,
    "reconcile": events_reconcile.run,
    "making": events_making.run,
    "crash": events_making.run_crash,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--seconds", type=float, default=20, help="length of each timed phase")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(PARTS)}")
    for name in arguments.parts or ["fanout", "reconcile", "making"]:
        print(f"\n== {name}", flush=True)
        PARTS[name](arguments.seconds)


if __name__ == "__main__":
    main()
