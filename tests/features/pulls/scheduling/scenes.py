import math
import random
from dataclasses import replace

from tests.features.pulls.scheduling.simulated_link import Image, Registry, Scene


def storm(shared_slots, **weather):
    registry = Registry(**{"latency": 0.15} | weather)
    large = [Image(n / 2, (mib / 4,) * 4, registry) for n, mib in enumerate((320, 240, 160, 80))]
    return Scene(20, (*large, *[Image(2, (2,), registry)] * 8), shared_slots)


def uneven_storm(shared_slots, seed):
    """As under a real kubelet: the pods come unevenly, and on a busy node some looks come late."""
    draw, scene = random.Random(seed), storm(shared_slots)
    late = draw.choice([0.3, 1, 2.5])
    images = [replace(image, at=image.at + draw.uniform(0, 0.3)) for image in scene.images[:4]]
    images += [replace(image, at=image.at + draw.uniform(late / 3, late)) for image in scene.images[4:]]
    return replace(scene, images=tuple(images), missed=draw.choice([0, 0.1, 0.3]))


def random_scene(seed):
    draw = random.Random(seed)
    rate = draw.choice([5, 20, 20, 50, 100, 400])
    registries = [
        Registry(
            f"r{n}",
            latency=draw.choice([0, 0.05, 0.15, 0.15, 0.5, 1, 3]),
            rate=draw.choice([math.inf] * 3 + [rate * draw.uniform(0.1, 1.2)]),
            each=draw.choice([math.inf] * 2 + [rate * draw.uniform(0.05, 1.2)]),
            ignores_range=draw.random() < 0.15,
        )
        for n in range(draw.choice([1, 1, 2, 3]))
    ]
    images, spread = [], draw.choice([0, 2, 10, 30])
    for _ in range(draw.randint(2, 10)):
        mib = rate * draw.choice([0.1, 1, 4, 10]) * draw.uniform(0.5, 1.5)
        weights = [draw.random() ** 2 + 0.01 for _ in range(draw.choice([1, 1, 2, 4, 8]))]
        layers = tuple(mib * weight / sum(weights) for weight in weights)
        images.append(Image(round(draw.uniform(0, spread), 1), layers, draw.choice(registries)))
    if draw.random() < 0.15:
        images += [Image(0, (1,), Registry("silent", math.inf))] * 6
    return Scene(rate, tuple(images), shared_slots=draw.random() < 0.5)


def excess_seconds(ours, direct):
    """Beyond 5% and a second later than direct, in the mean or at the last."""
    return max(ours.mean - 1.05 * direct.mean - 1, ours.last - 1.05 * direct.last - 1)
