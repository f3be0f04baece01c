"""The short chaos run. `python -m tests.soak` is the long one."""

from tests.soak.run import Soak

CHAOS_SECONDS = 75


def test_pods_converge_and_nothing_leaks_after_chaos(make_node):
    with make_node() as node:
        soak = Soak(node, seed=1)
        report = soak.run(CHAOS_SECONDS)
        print(report, soak.diary, sep="\n")
        assert report.problems == []
    done = soak.diary.counts()
    for trouble in ("proxy SIG", "containerd SIG", "API server", "registry freezes", "subscriber", "broken"):
        assert any(what.startswith(trouble) for what in done), trouble
