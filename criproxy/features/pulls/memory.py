"""Keeps across restarts which registries resume downloads."""

import time
from typing import Any

from criproxy.core.state import StateFolder
from criproxy.features.pulls.scheduling.registries import LOSSY_SECONDS, Record, Registries

STATE_NAME, STATE_VERSION = "registries", 1


def remember(registries: Registries, state: StateFolder) -> None:
    """Load what is stored, and store each change. It is as bounded as `registries`."""

    def save() -> None:
        records, now = registries.records, time.monotonic()
        document = {
            "resume": [name for name, record in records.items() if record.resumes],
            "lossyUntil": {
                name: round(time.time() + records[name].lossy_until - now) for name in registries.lossy(now)
            },
        }
        state.save(STATE_NAME, STATE_VERSION, document)

    registries.records.update(state.load(STATE_NAME, STATE_VERSION, _decode) or {})
    registries.on_learnt = save


def _decode(document: Any) -> dict[str, Record]:
    records = {str(name): Record(resumes=True) for name in document["resume"]}
    for name, until_unix in document["lossyUntil"].items():
        seconds = min(until_unix - time.time(), LOSSY_SECONDS)
        records[name] = Record(lossy_until=time.monotonic() + seconds)
    return records
