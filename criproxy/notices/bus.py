"""Notices are frozen values. Logs, metrics, the admin API and Kubernetes Events all derive from them."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

from criproxy.core.subject import Subject

Level = Literal["debug", "info", "warning", "error"]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Notice:
    """A subclass is a frozen dataclass. Its fields are logged, so none may hold a request or a secret."""

    #: The log line's `event`, such as `pull.started`.
    name: ClassVar[str]
    #: None is not logged.
    level: ClassVar[Level | None] = "info"

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @property
    def log_level(self) -> Level | None:
        """Override where the level depends on the fields."""
        return self.level


class FeedNotice(Notice):
    """A notice that also shows in `criproxy events`, with `name` as its type."""

    subject: Subject

    def summary(self) -> str:
        """One line for a person."""
        raise NotImplementedError


class FeatureCrashed(Notice):
    """A bug of ours. Whatever it interrupted went on without the feature."""

    name = "feature.crashed"
    level = "error"

    feature: str
    during: str
    error: str
    frames: tuple[str, ...]

    @classmethod
    def of(cls, feature: str, during: str, error: BaseException) -> Self:
        # An exception's own text may quote a request, so only its type and place are kept.
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        frames = traceback.extract_tb(error.__traceback__)[-8:]
        return cls(
            feature=feature,
            during=during,
            error=type(error).__name__,
            frames=tuple(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames),
        )


N = TypeVar("N", bound=Notice)
T = TypeVar("T")


class Notices:
    """Delivers each notice at once, on the event loop. Listeners mustn't wait, and can't fail a publisher."""

    def __init__(self) -> None:
        self._listeners: dict[type, list[Callable[[Any], None]]] = {}

    def subscribe(self, kind: type[N], listener: Callable[[N], None]) -> Callable[[], None]:
        """Hear `kind` and its subclasses. Returns the function that unsubscribes."""
        listeners = self._listeners.setdefault(kind, [])
        listeners.append(listener)
        return lambda: listeners.remove(listener)

    def start(self, feature: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task whose bug is told of, even if nobody awaits it."""

        def ended(task: asyncio.Task[T]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.crashed(feature, "a task", error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        return task

    def publish(self, notice: Notice) -> None:
        for kind in reversed(type(notice).__mro__):
            for listener in tuple(self._listeners.get(kind, ())):
                try:
                    listener(notice)
                except Exception as error:
                    if not isinstance(notice, FeatureCrashed):
                        self.crashed("notices", notice.name, error)

    def crashed(self, feature: str, during: str, error: BaseException) -> None:
        self.publish(FeatureCrashed.of(feature, during, error))

    @contextmanager
    def guard(self, feature: str, during: str) -> Iterator[None]:
        """A bug ends the block, or the function that this decorates, and is reported."""
        try:
            yield
        except Exception as error:
            self.crashed(feature, during, error)
