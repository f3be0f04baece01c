"""From a start's steps to its phases."""

import random

import pytest

from criproxy.features.starts import record
from criproxy.features.starts.explanation import explain
from criproxy.features.starts.record import Container, Mark, Start, Step

GIB = 2**30
APP, INIT = Container("app", "app"), Container("setup", "init")


def start_of(*steps, containers=(APP,), ended=None):
    """It begins at 0."""
    steps = sorted(steps, key=lambda step: step.began)
    return Start("id", "shop", "web", "uid", 0, "binding", bool(containers), list(containers), steps, ended)


def phases(*steps, now=0, **options):
    return explain(start_of(*steps, **options), now).phases()


def run(name, at, **exit_):
    """A second to create it, and one to start it."""
    created = Step("create", at, at + 1, name, f"{name}:1")
    return created, Step("start", at + 1, at + 2, name, **exit_)


def pull(image, began, ended, *marks, **fields):
    return Step("pull", began, ended, image=image, marks=[Mark(*mark) for mark in marks], **fields)


def test_every_phase_of_a_plain_start_and_its_sentence():
    marks = (10, "queued", "a free slot"), (20, "running"), (150, "unpacking")
    model = pull("model:7", 10, 170, *marks, bytes_total=18 * GIB, bytes_fetched=18 * GIB)
    found = explain(start_of(Step("sandbox", 3, 9), model, *run("app", 170), ended=240), 0)
    assert found.phases() == {
        "beforeSandbox": 3,
        "sandbox": 6,
        "kubelet": 1,
        "queued": 10,
        "download": 130,
        "unpack": 20,
        "create": 1,
        "start": 1,
        "readiness": 68,
    }
    assert found.summary() == "2m10s of 4m went on downloading model:7 (18 GiB at 142 MiB/s)."
    assert found.detail(found.segments[3].cause.phase) == "queueing to pull model:7 (waiting for a free slot)"


def test_a_pull_is_split_only_where_its_bytes_were_seen():
    sandbox = Step("sandbox", 0, 1)
    assert phases(sandbox, pull("a", 1, 9), ended=9)["pull"] == 8
    assert phases(sandbox, pull("a", 1, 9, (1, "running"), bytes_total=5), ended=9)["pull"] == 8
    assert phases(sandbox, pull("a", 1, None, (1, "running"), bytes_total=5), now=9)["download"] == 8
    held = pull("a", 1, 9, (6, "running"), (8, "unpacking"), bytes_fetched=5)
    assert phases(sandbox, held, ended=9) == {"sandbox": 1, "pull": 5, "download": 2, "unpack": 1}


def test_a_prefetch_counts_only_where_the_pod_waited_for_it():
    marks = (0, "running"), (30, "unpacking")
    ahead, joined = (pull("app:1", at, 32, *marks, bytes_fetched=GIB) for at in (0, 21))
    steps = Step("sandbox", 2, 8), *run("setup", 8, exited=20), ahead, joined, *run("app", 32)
    assert phases(*steps, containers=[INIT, APP], ended=34) == {
        "beforeSandbox": 2,
        "sandbox": 6,
        "create": 2,
        "start": 2,
        "init": 10,
        "download": 10,
        "unpack": 2,
    }
    ahead.ended, ahead.marks = None, ahead.marks[:1]
    during = phases(Step("sandbox", 2, 8), *run("setup", 8), ahead, containers=[INIT, APP], now=15)
    assert (during["init"], "download" in during) == (5, False)
    failing = pull("setup:1", 8, 9, error="NotFound")
    assert phases(Step("sandbox", 2, 8), failing, ahead, containers=[INIT, APP], now=15)["backoff"] == 6


def test_back_off_lasts_until_the_retry_while_other_containers_go_on():
    other = Container("other", "app")
    failures = [pull("app:1", at, at + 1, error="NotFound") for at in (1, 15)]
    steps = Step("sandbox", 0, 1), *failures, pull("other:1", 2, 5), *run("other", 5)
    assert phases(*steps, containers=[APP, other], now=20)["backoff"] == 8 + 4
    found = phases(*steps, pull("app:1", 40, 41), *run("app", 41), containers=[APP, other], ended=45)
    assert (found["backoff"], found["pull"], found["readiness"]) == (8 + 24, 6, 2)


def test_a_corrected_image_ends_its_back_off():
    steps = Step("sandbox", 0, 1), pull("tpyo:1", 1, 2, error="NotFound"), pull("app:1", 9, 10)
    found = phases(*steps, *run("app", 10), ended=20)
    assert (found["backoff"], found["readiness"]) == (7, 8)


@pytest.mark.parametrize("containers", [[INIT, APP], []], ids=["watched", "unwatched"])
def test_an_init_container_that_fails_once(containers):
    tries = *run("setup", 1, exited=5, exit_code=1), *run("setup", 15, exited=20)
    found = phases(Step("sandbox", 0, 1), *tries, *run("app", 21), containers=containers, ended=23)
    assert (found["init"], found["backoff"], found["kubelet"]) == (2 + 3, 10, 1)


def test_a_sidecar_counts_until_the_kubelet_goes_on_and_a_crash_is_not_readiness():
    sidecar = Container("mesh", "sidecar")
    app = *run("app", 9, exited=13, exit_code=2), *run("app", 23)
    start = start_of(Step("sandbox", 0, 1), *run("mesh", 1), *app, containers=[sidecar, APP], ended=30)
    found = explain(start, 0)
    assert [found.phases()[name] for name in ("init", "backoff", "readiness")] == [6, 10, 2 + 5]
    assert found.summary() == "10s of 30s went on waiting to try app again (after exit code 2)."


def test_what_happened_in_our_absence_is_unknown():
    steps = Step("sandbox", 0, 1), pull("app:1", 1, 2, error="NotFound"), Step("unknown", 5, 50)
    assert phases(*steps, ended=60) == {"sandbox": 1, "pull": 1, "backoff": 3, "unknown": 55}
    retried = phases(*steps, pull("app:1", 58, None), now=60)
    assert (retried["unknown"], retried["backoff"]) == (45, 3 + 8)


def test_a_pod_that_has_failed_for_good_waits_for_no_retry():
    start = start_of(Step("sandbox", 0, 1), *run("setup", 1, exited=5, exit_code=1), containers=[INIT, APP])
    assert explain(start, 9).phases()["backoff"] == 4
    start.ended, start.until = 9, "failed"
    assert "backoff" not in explain(start, 9).phases()


def test_endless_retries_keep_a_bounded_record_with_its_beginning_and_end():
    start = start_of(Step("sandbox", 0, 1))
    for at in range(1, 20_000, 10):
        assert start.add(pull("app:1", at, at + 1, error="NotFound"))
    found = explain(start, 20_001)
    assert len(start.steps) <= record.MAX_STEPS
    assert [each.cause.phase for each in (found.segments[0], found.segments[-1])] == ["sandbox", "backoff"]
    assert found.phases().keys() == {"sandbox", "pull", "backoff", "unknown"}


def random_step(rng):
    def moment():
        return rng.choice([rng.uniform(-5, 65), rng.randrange(60)])

    began, name = moment(), rng.choice(["app", "setup", "mesh"])
    return Step(
        rng.choice(["sandbox", "pull", "pull", "create", "start", "start", "unknown"]),
        began,
        rng.choice([None, began, *[began + rng.expovariate(0.2)] * 5]),
        name,
        f"{name}:1",
        rng.choice(["", "", "NotFound"]),
        exited=rng.choice([None, moment()]),
        exit_code=rng.choice([0, 1]),
        marks=[
            Mark(at, rng.choice(["queued", "running", "unpacking"]))
            for at in sorted(moment() for _ in range(rng.randrange(4)))
        ],
        bytes_total=rng.choice([None, 0, GIB]),
        bytes_fetched=rng.choice([None, 0, GIB]),
    )


def test_the_phases_add_up_whatever_was_seen():
    for seed in range(1000):
        rng = random.Random(seed)
        end = rng.uniform(0, 60)
        containers = rng.choice([[], [APP], [INIT, Container("mesh", "sidecar"), APP]])
        steps = [random_step(rng) for _ in range(rng.randrange(15))]
        found = explain(start_of(*steps, containers=containers, ended=rng.choice([None, end])), end)
        assert sum(found.phases().values()) == pytest.approx(found.total_seconds), seed
        assert found.total_seconds == pytest.approx(end, abs=0.001), seed
        edges = [0, *(each.ended_ms for each in found.segments)]
        assert [each.began_ms for each in found.segments] == edges[:-1], seed
        assert all(each.ms > 0 for each in found.segments), seed
        assert found.summary() in found.breakdown(), seed


def test_a_prefetch_beside_the_kubelets_steps_changes_no_phase():
    for seed in range(200):
        rng = random.Random(seed)
        a, b, c, d = sorted(rng.uniform(1, 60) for _ in range(4))
        steps = [Step("sandbox", a, b), *run("setup", b, exited=c + 2), pull("app:1", c + 2, d + 2)]
        steps += run("app", d + 2)
        ahead = pull("app:1", rng.uniform(0, b), rng.uniform(b, d + 2), (0, "queued"))
        options = {"containers": [INIT, APP], "ended": 70}
        assert phases(*steps, ahead, **options) == phases(*steps, **options), seed
