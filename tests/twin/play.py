"""Plays a scene's steps on one node. Each waits for a condition on that node."""

import shutil
import time

from tests.twin import scene as steps
from tests.twin.outcome import Outcome
from tests.twin.pods import NAMESPACE, NO_ROOM, REFUSED_BY_GUARD, PodWatch
from tests.twin.stage import Stage

LOOK_SECONDS = 0.1
#: Gives background work the time to begin. If it is later, the scene tests less, and its outcome is the same.
QUIET_SECONDS = 1.6
#: With no byte sent for this long, a step is stuck, which is an outcome of its own.
PATIENCE_SECONDS = 90


def play(scene, checkout, logs=None):
    """`checkout` is the folder of the criproxy to run, or None for no proxy. `logs` gets the node's."""
    with Stage(scene, checkout) as stage:
        try:
            return _Play(scene, stage).run()
        finally:
            if logs:
                shutil.copytree(stage.node.namespaces.logs, logs, dirs_exist_ok=True)
                (logs / "requests.log").write_text("".join(f"{each}\n" for each in stage.node.link.requests))
                if stage.proxy:
                    shutil.copy(stage.proxy.log_path, logs)


class _Play:
    def __init__(self, scene, stage):
        self.scene, self.stage, self.link = scene, stage, stage.node.link
        self.watch = PodWatch(stage.node.api)
        self.outcome = Outcome()
        self.alive, self.deleted = {}, {}  # pods, by name
        self.released, self.expired, self.frozen = set(), set(), set()
        self.traffic, self.active_at = None, time.monotonic()

    def run(self):
        for number, step in enumerate(self.scene.steps):
            self.active_at = time.monotonic()
            try:
                self.do(step)
            except TimeoutError:
                late = [name for name, pod in (self.alive | self.deleted).items() if not self.is_at_rest(pod)]
                self.outcome.note("stuck", f"at step {number}, {step}, for {', '.join(late) or 'the node'}")
                break
        else:
            self.wait(self.is_proxy_idle)
        for pod in self.alive.values():
            self.judge(pod)
        self.outcome.count(self.stage)
        return self.outcome

    def do(self, step):
        stage, api = self.stage, self.stage.node.api
        match step:
            case steps.Pod():
                self.note_named(step, step.images)
                self.alive[step.name] = step
                stage.create(step)
            case steps.Release(name):
                self.released.add(name)
                stage.release(name)
            case steps.Delete(name):
                self.delete(name)
            case steps.Expire(name):
                self.expired.add(name)
                api.patch(f"{NAMESPACE}/pods/{name}", {"spec": {"activeDeadlineSeconds": 1}})
            case steps.MoveTag(image):
                stage.push(image)
                for pod in self.alive.values():
                    if image in pod.images and self.is_held_up(pod) and not pod.by_digest:
                        self.note_named(pod, [image])
            case steps.Quota(account, manifests):
                quotas = self.link.weather[steps.HOSTS["hub"]].quotas
                key = None if account == steps.ANONYMOUS else account
                if manifests is None:
                    del quotas[key]
                else:
                    quotas[key] = manifests
            case steps.Rate(rate):
                self.link.rate = rate
            case steps.Freeze(image, share):
                self.frozen.add(image)
                self.link.stops |= {layer.digest: int(layer.size * share) for layer in stage.layers(image)}
            case steps.Thaw(image):
                self.frozen.remove(image)
                self.link.stops |= {layer.digest: layer.size for layer in stage.layers(image)}
            case steps.Reach(image, share):
                self.wait(lambda: self.has_reached(image, share) or self.is_unwanted(image))
            case steps.Settle():
                self.wait(self.is_settled)
                if failed := [name for name in self.alive if self.watch.errors[name]]:
                    for name in failed:  # or the kubelet would try again, at a time of its own
                        self.delete(name)
                    self.wait(lambda: self.watch.gone.issuperset(failed))

    def delete(self, name):
        if pod := self.alive.pop(name, None):
            self.judge(pod)
            self.deleted[name] = pod
            self.stage.node.delete_pod(name, wait=False)

    # What is recorded

    def note_named(self, pod, images):
        stored = self.stage.stored()
        for image in images:
            edition = len(self.stage.editions[image]) - 1
            if pod.policy != "Never" and (image, edition) not in stored:
                self.outcome.named.add((pod.name, image, edition))

    def judge(self, pod):
        watch, outcome = self.watch, self.outcome
        started = watch.started(pod.name)
        if end := watch.end(pod.name):
            outcome.note("pod", end, pod=pod.name)
        for container in pod.images or ["app"]:
            has_pulled = container in watch.pulling[pod.name]
            if failure := watch.failure(pod.name, container):
                verdict, message = failure, watch.errors[pod.name][container]
                outcome.errors.append(f"{pod.name}: {message}")
                outcome.retried.add(container)
                if failure == NO_ROOM:
                    outcome.too_large.add(container)
                if REFUSED_BY_GUARD in message:
                    outcome.refused_by_guard.add(container)
            elif container not in started:
                verdict = "still pulling" if has_pulled else "never asked for"
                if has_pulled:
                    outcome.abandoned.add((pod.name, container))
            elif pod.images:
                edition = self.edition(container, started[container])
                verdict = f"ran edition {edition}"
                if has_pulled:
                    outcome.pulled.add((pod.name, container, edition))
            else:
                verdict = "ran"
            outcome.note("container", verdict, pod=pod.name, image=container)

    def edition(self, image, image_id):
        digests = [(each.by_digest, each.config.digest) for each in self.stage.editions[image]]
        return next((number for number, known in enumerate(digests) if image_id in known), image_id)

    def look(self):
        traffic = len(self.link.requests), self.link.bytes_sent()
        if traffic != self.traffic:
            self.traffic, self.active_at = traffic, time.monotonic()
        if self.stage.is_disk_low():
            self.outcome.note("disk", "past the threshold for eviction")
        limit = self.scene.settings.max_pulls
        if limit and len(self.link.in_flight.keys() & self.scene.images.keys()) > limit:
            self.outcome.note("downloads", f"more at once than the kubelet's limit of {limit}")

    # Conditions

    def wait(self, condition):
        give_up_at = time.monotonic() + 3 * PATIENCE_SECONDS  # retries keep a link busy for ever
        while True:
            self.look()
            if condition():
                return
            if time.monotonic() > min(self.active_at + PATIENCE_SECONDS, give_up_at):
                raise TimeoutError
            time.sleep(LOOK_SECONDS)

    def is_quiet(self):
        return time.monotonic() - self.active_at > QUIET_SECONDS

    def is_proxy_idle(self):
        """A prefetch names its image in the runtime for a moment, which the last look must not catch."""
        pulls = self.stage.proxy.client.pulls.list() if self.stage.proxy else ()
        return not any(pull.state in ("resolving", "downloading", "unpacking") for pull in pulls)

    def is_held_up(self, pod):
        return pod.waits and pod.name not in self.released

    def is_frozen(self, pod):
        return bool(self.frozen & self.watch.pulling[pod.name])

    def is_at_rest(self, pod):
        watch, name = self.watch, pod.name
        if name in self.deleted:
            return name in watch.gone or self.is_frozen(pod)
        if watch.end(name) or name in self.expired:
            return watch.has_finished(name)
        if self.is_held_up(pod):
            return watch.is_in_init(name) or name in watch.unmounted
        if self.is_frozen(pod) and not watch.errors[name]:
            return self.is_entitled(pod)
        if pod.exits and not watch.errors[name]:
            return watch.has_finished(name)
        return {*watch.started(name), *watch.errors[name]} >= {*(pod.images or ["app"])}

    def is_entitled(self, pod):
        """Any other pod is about to be refused, and never gets as far as a frozen layer."""
        image = self.scene.images[pod.images[0]]
        account = pod.accounts(image)[-1]
        if account == steps.ANONYMOUS:
            return image.registry != "private"
        return steps.SECRETS[account] == steps.PASSWORDS[account]

    def is_settled(self):
        pods = (self.alive | self.deleted).values()
        if not all(map(self.is_at_rest, pods)) or self.is_kubelet_due_to_free_disk():
            return False
        return self.is_quiet() or not any(self.is_held_up(pod) or self.is_frozen(pod) for pod in pods)

    def is_kubelet_due_to_free_disk(self):
        has_cost_a_pod = any(self.watch.end(name) or self.watch.errors[name] for name in self.scene.pods)
        return self.stage.is_disk_low() and not has_cost_a_pod

    def has_reached(self, image, share):
        goals = {layer.digest: int(layer.size * share) for layer in self.stage.layers(image)}
        return any(
            each.offset + each.bytes_sent >= goals[each.reference]
            for each in self.link.requests
            if each.reference in goals
        )

    def is_unwanted(self, image):
        return self.is_quiet() and all(
            self.is_at_rest(pod) and (self.watch.errors[pod.name] or not self.is_frozen(pod))
            for pod in self.alive.values()
            if image in pod.images
        )
