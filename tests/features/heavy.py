"""Pods with as many labels and annotations as Kubernetes allows."""

import gc
import tracemalloc

from criproxy.cri.v1 import cri_pb2 as cri

HEAVY = {
    "labels": {"labels": {f"label-{number}": "v" * 60 for number in range(2000)}},
    "annotations": {"annotations": {"note": "a" * 256 * 2**10}},
}


def sandbox_status(number, weight):
    metadata = {"name": f"pod-{number}", "uid": f"uid-{number}"}
    return cri.PodSandboxStatus(id=f"s{number}", metadata=metadata, **HEAVY[weight])


def bytes_kept(fill):
    """By what `fill` returns."""
    tracemalloc.start()
    try:
        result = fill()
        gc.collect()
        assert result is not None
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
