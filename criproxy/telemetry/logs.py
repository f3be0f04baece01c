"""Log lines from notices. A reader that stops reading costs lines, never time."""

import dataclasses
import enum
import logging
import os
import queue
import re
import select
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from criproxy.core.subject import Pod, Subject
from criproxy.core.text import safe
from criproxy.notices.bus import Notice

# structlog loads rich if it can, to print tracebacks that we never give it. That would cost 4 MiB.
_rich_is_hidden = sys.modules.setdefault("rich", None) is None  # type: ignore[arg-type]
try:
    import structlog
finally:
    if _rich_is_hidden:
        del sys.modules["rich"]

MAX_QUEUED_LINES = 4096
MAX_FIELD_LENGTH = 4096
FLUSH_SECONDS = 0.5
# Later lines can quote the arguments of whatever failed, and grpcio quotes bytes that aren't UTF-8.
_QUOTING = re.compile(r"""\n|\bb['"]""")


class LineWriter:
    """A structlog logger that writes to a file descriptor from a thread of its own."""

    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self._fd = fd
        self._lines = queue.Queue[str | threading.Event](MAX_QUEUED_LINES)
        threading.Thread(target=self._write, name="logs", daemon=True).start()

    def info(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self.dropped += 1

    debug = warning = error = critical = info

    def flush(self) -> None:
        written = threading.Event()
        with suppress(queue.Full):
            self._lines.put(written, timeout=FLUSH_SECONDS)
            written.wait(FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = f"{line}\n".encode(errors="backslashreplace")
            while data:
                try:
                    data = data[os.write(self._fd, data) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])
                except OSError:
                    self.dropped += 1
                    break


class Logs:
    def __init__(self, level: str, style: str, fd: int = 2) -> None:
        self.writer = LineWriter(fd)
        self._level = logging.getLevelNamesMapping()[level.upper()]
        renderer: structlog.typing.Processor = (
            structlog.processors.JSONRenderer()
            if style == "json"
            else structlog.dev.ConsoleRenderer(colors=os.isatty(fd), sort_keys=False)
        )
        stamp = structlog.processors.TimeStamper(fmt="iso", utc=True)
        self._logger = structlog.wrap_logger(
            self.writer,
            processors=[structlog.processors.add_log_level, stamp, renderer],
            wrapper_class=structlog.make_filtering_bound_logger(self._level),
        ).bind()

    def enabled(self, level: str) -> bool:
        return logging.getLevelNamesMapping()[level.upper()] >= self._level

    def notice(self, notice: Notice) -> None:
        if (level := notice.log_level) and self.enabled(level):
            getattr(self._logger, level)(notice.name, **_fields(notice))

    def capture_libraries(self) -> None:
        """Take over Python's logging. Below warnings, libraries print URLs and headers."""
        logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler(self._logger)], force=True)
        logging.captureWarnings(True)


class _LibraryHandler(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"logger": record.name, "message": safe(_QUOTING.split(record.getMessage(), maxsplit=1)[0])}
        if record.exc_info and record.exc_info[0]:
            fields["error"] = record.exc_info[0].__name__  # its text can quote them too
        if fields.get("error") == "ExecuteBatchError":
            return  # grpcio couldn't send a call's end, because its reader had frozen or left
        log = self._logger.error if record.levelno >= logging.ERROR else self._logger.warning
        log("library.message", **fields)


def _fields(value: Any) -> dict[str, object]:
    fields: dict[str, object] = {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        if isinstance(item, Subject):
            fields |= {"pod": item.pod, "container": item.container, "image": item.image}
        else:
            fields[field.name] = item
    return {key: _plain(item) for key, item in fields.items() if item is not None}


def _plain(value: object) -> object:
    match value:
        case enum.Enum():
            return getattr(value, "label", value.value if isinstance(value.value, str) else value.name)
        case float():
            return round(value, 6) if abs(value) < float("inf") else str(value)  # JSON has no infinity
        case None | bool() | int():
            return value
        case str() | Pod() | PurePath():
            return safe(str(value), MAX_FIELD_LENGTH)
        case Mapping():
            return {safe(str(key)): _plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_plain(item) for item in value]
        case _ if dataclasses.is_dataclass(value):
            return _fields(value)
    return f"<{type(value).__name__}>"
