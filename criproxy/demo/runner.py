"""Sets the stage, plays the scenes in order and clears up."""

import os
import tempfile
import time
from pathlib import Path

import grpc

from criproxy.core.text import format_seconds
from criproxy.demo import events, faults, pulls, relay, resize, starts
from criproxy.demo.screen import Screen
from criproxy.demo.stage import SceneError, Stage

SCENES = {
    "relay": relay,
    "pulls": pulls,
    "starts": starts,
    "resize": resize,
    "events": events,
    "faults": faults,
}

_LONGEST_TEMP_BYTES = 60  # what leaves room for a socket's name


def play(names: list[str], screen: Screen) -> None:
    """Raises SceneError if a scene doesn't see what it shows."""
    started = time.monotonic()
    screen.title("criproxy demo", "a small kubelet -> the real criproxy -> a simulated runtime")
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_BYTES else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="criproxy-demo-", dir=parent) as folder,
        Stage(Path(folder), screen) as stage,
    ):
        for index, name in enumerate(names):
            try:
                if index:
                    stage.reset()
                SCENES[name].play(stage)
            except grpc.RpcError as error:
                raise SceneError(f"the {name} scene: a call failed: {error.details()}") from error
            except SceneError as error:
                raise SceneError(f"the {name} scene: {error}") from error
    screen.heading(f"Done in {format_seconds(time.monotonic() - started)}")
    screen.say("Nothing is left running. `criproxy serve --help` has the flags for a real node.")
