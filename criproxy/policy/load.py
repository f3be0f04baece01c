"""From sources to a whole, valid set of policies, or to all that is wrong with them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from criproxy.policy.documents import RawDocument, read_documents
from criproxy.policy.files import Source, read_sources
from criproxy.policy.kinds.fault import Fault
from criproxy.policy.kinds.pull import DEFAULT_PULL_POLICY, PullPolicy
from criproxy.policy.kinds.resize import ResizePolicy
from criproxy.policy.model import API_VERSION, Document
from criproxy.policy.problems import MAX_PROBLEMS, PolicyError, Problem, suggest
from criproxy.policy.tree import Budget

__all__ = ["KINDS", "PolicyError", "PolicySet", "Problem", "Source", "load", "parse", "read_sources"]

MAX_POLICIES = 5000
KINDS: Mapping[str, type[Document]] = {kind.__name__: kind for kind in (PullPolicy, ResizePolicy, Fault)}


@dataclass(frozen=True)
class PolicySet:
    """Iterates over the documents that were given, so not over the default PullPolicy."""

    pull: PullPolicy = field(default_factory=lambda: DEFAULT_PULL_POLICY)
    #: In name order.
    resize: tuple[ResizePolicy, ...] = ()
    faults: tuple[Fault, ...] = ()
    #: Changes with what the documents say, not with comments, order or file names.
    digest: str = field(default=hashlib.sha256().hexdigest()[:12], compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)
    #: `file:line` by kind and name.
    origins: Mapping[tuple[str, str], str] = field(default_factory=dict, compare=False, repr=False)

    def __iter__(self) -> Iterator[Document]:
        if self.pull is not DEFAULT_PULL_POLICY:
            yield self.pull
        yield from self.resize
        yield from self.faults

    @property
    def counts(self) -> dict[str, int]:
        return {kind: sum(document.kind == kind for document in self) for kind in KINDS}

    def origin_of(self, document: Document) -> str:
        return self.origins.get((document.kind, document.name), "built in")


def load(path: Path | str, *, faults_enabled: bool = True) -> PolicySet:
    return parse(read_sources(path), faults_enabled=faults_enabled)


def parse(sources: Iterable[Source], *, faults_enabled: bool = True) -> PolicySet:
    """Raises PolicyError. Without `faults_enabled`, Faults are skipped unread, with a warning."""
    problems: list[Problem] = []
    skipped: list[RawDocument] = []
    found: dict[tuple[str, str], tuple[Document, RawDocument]] = {}
    for raw in _documents(sources, problems):
        if not faults_enabled and isinstance(raw.value, dict) and raw.value.get("kind") == "Fault":
            skipped.append(raw)
            continue
        try:
            model = _model_of(raw)
            document = _validate(raw, model)
        except PolicyError as error:
            problems += error.problems
            continue
        # Every PullPolicy competes for one place.
        key = (document.kind, "" if model is PullPolicy else document.name)
        if key in found:
            problems.append(_duplicate(raw, *found[key]))
        else:
            found[key] = (document, raw)
    if problems:
        raise PolicyError(problems)
    return _assemble([found[key] for key in sorted(found)], skipped)


def _documents(sources: Iterable[Source], problems: list[Problem]) -> Iterator[RawDocument]:
    """Adds to `problems`, and ends once they are more than anyone is shown."""
    count, budget = 0, Budget()
    for source in sources:
        try:
            documents = read_documents(source.name, source.data, budget)
        except PolicyError as error:
            problems += error.problems
            documents = []
        count += len(documents)
        if count > MAX_POLICIES:
            problems.append(
                Problem(file=source.name, message=f"more than {MAX_POLICIES} policies", cure="remove some")
            )
            return
        for document in documents:
            if len(problems) <= MAX_PROBLEMS:
                yield document
        if len(problems) > MAX_PROBLEMS or budget.left < 0:
            return


def _model_of(raw: RawDocument) -> type[Document]:
    if not isinstance(raw.value, dict):
        raise PolicyError(
            [raw.problem((), "not a policy", "a policy has apiVersion, kind, metadata and spec")]
        )
    kind, version = raw.value.get("kind"), raw.value.get("apiVersion")
    problems = []
    if version != API_VERSION:
        message = "missing" if version is None else "unknown version"
        problems.append(raw.problem(("apiVersion",), message, f"write apiVersion: {API_VERSION}"))
    if not isinstance(kind, str) or kind not in KINDS:
        message = "missing" if kind is None else "unknown kind"
        problems.append(
            raw.problem(("kind",), message, suggest(kind if isinstance(kind, str) else "", KINDS))
        )
    if problems:
        raise PolicyError(problems)
    return KINDS[str(kind)]


def _validate(raw: RawDocument, model: type[Document]) -> Document:
    try:
        return raw.validate(model)
    except PolicyError:
        raise
    except Exception as error:
        # A validator's bug must not keep the daemon from starting on its last good set.
        message = f"checking it failed with {type(error).__name__}"
        raise PolicyError(
            [raw.problem((), message, "this is a bug in criproxy; please report it")]
        ) from error


def _duplicate(raw: RawDocument, first: Document, first_raw: RawDocument) -> Problem:
    place = f"{first_raw.file}:{first_raw.line}"
    if isinstance(first, PullPolicy):
        message = f"there can be only one PullPolicy, and {first.name} is at {place}"
        return raw.problem(("metadata", "name"), message, "merge them, or remove the duplicate")
    return raw.problem(
        ("metadata", "name"), f"duplicate name of a {first.kind}, first at {place}", "rename one"
    )


def _assemble(found: list[tuple[Document, RawDocument]], skipped: list[RawDocument]) -> PolicySet:
    documents = [document for document, _ in found]
    digest = hashlib.sha256()
    for _, raw in found:
        digest.update(json.dumps(raw.value, sort_keys=True).encode())
    warnings = [
        str(raw.problem(("kind",), "skipped", "start criproxy with --enable-faults to use it"))
        for raw in skipped[:MAX_PROBLEMS]
    ]
    if len(skipped) > MAX_PROBLEMS:
        warnings.append(f"{len(skipped) - MAX_PROBLEMS} more Faults were skipped")
    return PolicySet(
        pull=next(
            (document for document in documents if isinstance(document, PullPolicy)), DEFAULT_PULL_POLICY
        ),
        resize=tuple(document for document in documents if isinstance(document, ResizePolicy)),
        faults=tuple(document for document in documents if isinstance(document, Fault)),
        digest=digest.hexdigest()[:12],
        warnings=tuple(warnings),
        origins={(document.kind, document.name): f"{raw.file}:{raw.line}" for document, raw in found},
    )
