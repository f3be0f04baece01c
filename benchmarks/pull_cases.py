"""The scenes that the pull benchmarks play: who asks for which image when, and in what weather."""

import os
import shutil
from dataclasses import dataclass, field, replace

from tests.real.harness import OTHER_REGISTRY, REGISTRY, Weather, programs
from tests.real.harness.images import ImageStore

#: 1.6 and 2.1, or the one that $CRIPROXY_CONTAINERD names.
RUNTIMES = tuple(dict.fromkeys((programs.DEFAULT_CONTAINERD, programs.NEWEST_CONTAINERD)))
#: Generated layers stay here between runs, a few GiB in all. It is safe to delete.
IMAGE_CACHE = programs.programs_folder() / "images"


@dataclass(frozen=True)
class Pull:
    """One pod's call. Pulls of one name ask for the same image."""

    name: str
    #: As for `Node.push_image`.
    layers: tuple[float | tuple[str, float], ...]
    after_seconds: float = 0
    registry: str = REGISTRY
    static_pod: bool = False
    #: The node has the image, as with `imagePullPolicy: Always`.
    present: bool = False
    #: It can't end within the scene, so it is neither waited for nor counted.
    endless: bool = False
    #: Through criproxy, it must take at most this share of its direct time, in every round.
    share: float | None = None


@dataclass(frozen=True)
class Scene:
    title: str
    #: Of the link, in MiB/s. None is as fast as the machine goes.
    rate: float | None
    pulls: list[Pull]
    weather: dict[str, Weather] = field(default_factory=dict)
    small_files: bool = False
    #: The processor sets its pace, so nothing may run beside it.
    cpu_bound: bool = False
    give_up_seconds: float = 120

    def push_images(self, add):
        """Each pull's image, in order. `add` is `Node.push_image`, or takes the same."""
        return [add(p.name, p.layers, registry=p.registry, small_files=self.small_files) for p in self.pulls]

    def set_weather(self, link):
        link.reset()
        link.rate = self.rate
        link.weather |= {registry: replace(weather) for registry, weather in self.weather.items()}


def prepare_images(scenes, image_cache):
    """Make the layers and read them into memory, so that no run waits for the disk."""
    store = ImageStore(image_cache)
    for scene in scenes:
        images = scene.push_images(lambda *image, registry, **more: store.add(registry, *image, **more))
        for layer in {layer for image in images for layer in image.layers}:
            with open(store.path(layer), "rb") as file, open(os.devnull, "wb") as nowhere:
                shutil.copyfileobj(file, nowhere)
                os.fsync(file.fileno())


def split(mib):
    return (mib / 4,) * 4


def single_layers(*sizes, apart_seconds=0, **options):
    return [Pull(f"large-{mib}", (mib,), n * apart_seconds, **options) for n, mib in enumerate(sizes)]


def behind_six_that_hang(stage):
    hung = [Pull(f"hung-{n}", (8,), registry=OTHER_REGISTRY, endless=True) for n in range(6)]
    return {
        "rate": 100,
        "pulls": [*hung, Pull("critical", (2,), 2, static_pod=True)],
        "weather": {OTHER_REGISTRY: Weather(hang=stage)},
        "give_up_seconds": 15,
    }


NEAR = {REGISTRY: Weather(latency_seconds=0.15)}

SCENES = {
    "dead-registry": Scene(
        "a critical pull, behind six from a registry that never answers", **behind_six_that_hang("request")
    ),
    "slow-registry": Scene(
        "125 MiB from a fast registry, behind two large pulls at 0.2 MiB/s",
        200,
        [*single_layers(105, 110, registry=OTHER_REGISTRY, endless=True), Pull("fast", (125,), 3)],
        {OTHER_REGISTRY: Weather(rate=0.2)},
        cpu_bound=True,
        give_up_seconds=20,
    ),
    "connection-limit": Scene(
        "four images of 110 to 170 MiB, each connection limited to 10 MiB/s",
        100,
        single_layers(110, 130, 150, 170),
        {REGISTRY: Weather(connection_rate=10)},
    ),
    "many-small": Scene(
        "36 images of 1 MiB, 1 s a request",
        100,
        [Pull(f"small-{n}", (1,)) for n in range(36)],
        {REGISTRY: Weather(latency_seconds=1)},
    ),
    "far-registry": Scene(
        "110, 130 and 150 MiB at 30 MiB/s, 3 s a request",
        30,
        single_layers(110, 130, 150),
        {REGISTRY: Weather(latency_seconds=3)},
    ),
    "always-checks": Scene(
        "one layer of 220 MiB at 20 MiB/s, beside checks of a present image, 0.5 s a request",
        20,
        [*single_layers(220), *(Pull("present", (1,), 2.5 + 1.25 * n, present=True) for n in range(8))],
        {REGISTRY: Weather(latency_seconds=0.5)},
    ),
    "storm": Scene(
        "320, 240, 160 and 80 MiB half a second apart, then eight of 2 MiB, at 20 MiB/s, 0.15 s a request",
        20,
        [
            *(Pull(f"large-{mib}", split(mib), n / 2) for n, mib in enumerate((320, 240, 160, 80))),
            *(Pull(f"small-{n}", (2,), 2) for n in range(8)),
        ],
        NEAR,
    ),
    "fifth-done": Scene(
        "20 MiB when 240 MiB is a fifth done, at 20 MiB/s, 0.15 s a request",
        20,
        [Pull("large-240", split(240)), Pull("small-20", (20,), 3, share=0.6)],
        NEAR,
    ),
    "equal": Scene(
        "eight of 160 MiB at once, at 100 MiB/s",
        100,
        [Pull(f"equal-{n}", split(160)) for n in range(8)],
        cpu_bound=True,
    ),
    "unthrottled": Scene(
        "eight of 80 MiB at once, as fast as the processor goes",
        None,
        [Pull(f"equal-{n}", split(80)) for n in range(8)],
        cpu_bound=True,
    ),
    "hung-manifests": Scene(
        "a critical pull, behind six whose manifests never come", **behind_six_that_hang("manifest")
    ),
    "hung-layers": Scene(
        "a critical pull, behind six whose layers stop halfway", **behind_six_that_hang("layer")
    ),
    "no-ranges": Scene(
        "220, 130 and 40 MiB three seconds apart at 25 MiB/s, from a registry that ignores Range",
        25,
        single_layers(220, 130, 40, apart_seconds=3),
        {REGISTRY: Weather(latency_seconds=0.15, ignore_range=True)},
    ),
    "two-speeds": Scene(
        "40 and 50 MiB from a registry of 6 MiB/s, and 150 and 220 MiB from a fast one, at 30 MiB/s",
        30,
        [*single_layers(40, 50, registry=OTHER_REGISTRY), *single_layers(150, 220)],
        NEAR | {OTHER_REGISTRY: Weather(latency_seconds=0.3, rate=6)},
    ),
    "staggered": Scene(
        "seven images, each smaller than the last, two seconds apart at 30 MiB/s",
        30,
        [Pull(f"large-{mib}", split(mib), 2 * n) for n, mib in enumerate((160, 120, 80, 60, 40, 20, 10))],
        NEAR,
    ),
    "shared-layers": Scene(
        "four images on one base of 150 MiB, and one of 110 MiB apart from them, at 25 MiB/s",
        25,
        [
            *(Pull(f"app-{mib}", (("base", 150), mib), n / 2) for n, mib in enumerate((60, 40, 20, 5))),
            Pull("large-110", (110,), 2),
        ],
        NEAR,
    ),
    "slow-unpacking": Scene(
        "six images of 8,000 to 23,000 small files, at 200 MiB/s",
        200,
        [Pull(f"files-{mib}", split(mib)) for mib in (180, 160, 140, 120, 100, 64)],
        small_files=True,
        cpu_bound=True,
    ),
}
