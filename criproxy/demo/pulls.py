"""Small images don't wait behind a large one, and a paused pull loses nothing."""

from criproxy.demo.stage import Stage
from criproxy.testing.kubelet import FakePod

_MIB = 2**20
_MODEL, _APP, _DNS = (f"registry.example/{name}:1" for name in ("model", "app", "dns"))


def play(stage: Stage) -> None:
    stage.heading("Pulls go in the best order, and show their progress")
    stage.write_policy(
        """
        apiVersion: criproxy/v1
        kind: PullPolicy
        metadata: {name: default}
        spec:
          maxParallelLarge: 1
        """,
        "pulls.yaml",
    )
    runtime, client = stage.runtime, stage.daemon.client
    runtime.define_image(_MODEL, [600 * _MIB, 400 * _MIB])
    runtime.define_image(_APP, [400 * _MIB])
    runtime.define_image(_DNS, [2 * _MIB])
    runtime.set_link_rate(0)

    def reaches(image: str, state: str, bytes_done: int = 0) -> None:
        stage.wait_for(
            lambda: any(
                (pull.image, pull.state) == (image, state) and pull.bytes_done >= bytes_done
                for pull in client.pulls.list()
            ),
            f"{image} to be {state}",
        )

    stage.say("A 1000 MiB image is on its way when two pods ask for one of 400 MiB, and a third for 2 MiB.")
    calls = [stage.kubelet.start_pull(_MODEL, pod=FakePod.named("model"))]
    with stage.follow("pulls", "--watch", live=True) as lines:
        stage.wait_for(lambda: client.status().features["pulls"]["watchers"], "the watch to begin")
        runtime.set_link_rate(30 * _MIB)
        reaches(_MODEL, "downloading", 20 * _MIB)
        calls += [stage.kubelet.start_pull(_APP, pod=FakePod.named(name)) for name in ("app-1", "app-2")]
        reaches(_MODEL, "paused")
        stage.kubelet.pull(_DNS, pod=FakePod.named("dns"))
        runtime.set_link_rate(500 * _MIB)
        for call in calls:
            call.result()
        stage.wait_for(lambda: not lines or f"{_MODEL}  done" in "".join(lines), "the watch to show the end")

    ended = [pull.image for pull in client.pulls.list(recent=True) if pull.image in (_MODEL, _APP, _DNS)]
    # A pod that asks for a tag after its pull has begun gets a second one, which fetches nothing.
    stage.expect(list(dict.fromkeys(ended)) == [_DNS, _APP, _MODEL], "the smallest finished first")
    stage.expect(
        runtime.bytes_fetched == 1402 * _MIB, "the large pull paused and resumed, with no byte fetched twice"
    )
