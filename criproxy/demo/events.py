"""Two subscribers get every event from a runtime that has none, and lose none when it restarts."""

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.demo.stage import Stage


def play(stage: Stage) -> None:
    stage.heading("Container events on a runtime that has none")
    stage.reset(events="none")
    stage.say("This runtime answers GetContainerEvents with Unimplemented, so criproxy makes the events.")
    with (
        stage.kubelet.events(timeout=60) as first,
        stage.kubelet.events(timeout=60) as second,
        stage.follow("events", "--type", "container") as lines,
    ):
        stage.wait_for(lambda: lines, "`criproxy events` to subscribe")
        pod = stage.kubelet.run_pod("web", namespace="shop")
        job = stage.kubelet.create_container(pod, "job")
        stage.runtime.exit_container(job, after_seconds=0.01)
        stage.kubelet.start_container(job)
        events = first.take(7)
        stage.kubelet.remove_container(job)
        events += first.take(1)
        stage.wait_for(lambda: "container.deleted" in lines[-1], "the job's last event")
        kinds = [event.container_event_type for event in events if event.container_id == job]
        stage.expect(
            kinds == cri.ContainerEventType.values(), "a job of 10 ms got its four events, once each"
        )

        stage.say("The runtime restarts, and the app crashes while it is away.")
        stage.runtime.stop()
        stage.runtime.exit_container(pod.container_id, 137)
        stage.runtime.start()
        events += first.take(1)
        stage.wait_for(lambda: "exit code 137" in lines[-1], "the missed event")
        stage.expect(
            events[-1].container_id == pod.container_id, "the streams stayed open, and told the crash"
        )
        stage.expect(second.take(9) == events, "both CRI subscribers got the same 9 events")
