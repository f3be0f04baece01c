"""Policies as they are deployed: in a ConfigMap, among whatever else kubectl, Helm or kustomize prints."""

import base64
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from criproxy.core.configs import Loader
from criproxy.core.text import safe
from criproxy.policy.files import Source, holds_policies, is_cases_file, read_sources
from criproxy.policy.problems import PolicyError, Problem
from criproxy.policy.tree import decode_text

MAX_BYTES = 32 * 2**20
_OUR_VERSION = re.compile(rb"""apiVersion["']?\s*:\s*["']?criproxy""", re.IGNORECASE)


@dataclass
class Deployed:
    policies: list[Source] = field(default_factory=list)
    cases: list[Source] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_manifest: bool = False


def read_deployed(path: str) -> Deployed:
    """A folder is read as the daemon reads it. A file, a pipe, or - for standard input, may be a manifest."""
    if path == "-":
        return unwrap(Source("standard input", sys.stdin.buffer.read(MAX_BYTES + 1)))
    if Path(path).is_fifo() or Path(path).is_file():  # the daemon refuses pipes, which could stall it
        with suppress(OSError), open(path, "rb") as file:
            return unwrap(Source(path, file.read(MAX_BYTES + 1)))
    return Deployed(list(read_sources(path)))


def unwrap(source: Source) -> Deployed:
    """With no ConfigMap of ours and no List in it, it stays as it is, and the loader says what is wrong."""
    text = decode_text(source.name, source.data, MAX_BYTES)
    try:
        documents = list(yaml.compose_all(text.encode(), Loader))
        objects = list(_flatten(documents))
    except (yaml.YAMLError, RecursionError):
        return Deployed([source])
    maps = [each for each in objects if _text(each, "kind") == "ConfigMap"]
    ours = [each for each in maps if len(objects) == 1 or _is_ours(source.name, each)]
    loose = [each for each in objects if _text(each, "apiVersion").startswith("criproxy")]
    if not ours and not (loose and any(map(_is_list, documents))):
        return Deployed([source])
    deployed = Deployed(is_manifest=True)
    for each in ours:
        for key, content in _entries(source.name, each):
            if holds_policies(key):
                deployed.policies.append(content)
            elif is_cases_file(key):
                deployed.cases.append(content)
            else:
                deployed.warnings.append(f"{safe(content.name)}: isn't read; end a policy's key in .yaml")
    for each in loose:  # at its own line and column
        start = each.start_mark
        part = "\n" * start.line + " " * start.column + text[start.index : each.end_mark.index]
        deployed.policies.append(Source(source.name, part.encode()))
    return deployed


def _flatten(nodes: Iterable[yaml.Node]) -> Iterator[yaml.Node]:
    for node in nodes:
        if _is_list(node):
            items = _child(node, "items")
            yield from items.value if isinstance(items, yaml.SequenceNode) else ()
        elif isinstance(node, yaml.SequenceNode):
            yield from node.value
        elif isinstance(node, yaml.MappingNode):
            yield node


def _is_list(node: yaml.Node) -> bool:
    return _text(node, "kind").endswith("List")


def _is_ours(file: str, configmap: yaml.Node) -> bool:
    is_named = _text(configmap, "metadata", "name") == "criproxy"
    return is_named or any(_OUR_VERSION.search(content.data) for _, content in _entries(file, configmap))


def _entries(file: str, configmap: yaml.Node) -> Iterator[tuple[str, Source]]:
    """Named as the daemon names them, after the file."""
    owner = "/".join(filter(None, (_text(configmap, "metadata", key) for key in ("namespace", "name"))))
    for section in ("data", "binaryData"):
        entries = _child(configmap, section)
        for key, value in entries.value if isinstance(entries, yaml.MappingNode) else ():
            try:
                data = base64.b64decode(value.value) if section == "binaryData" else value.value.encode()
            except (AttributeError, TypeError, ValueError):
                line, cure = key.start_mark.line + 1, "write a | after the key, and base64 in binaryData"
                problem = Problem(
                    file=file, line=line, field=f"{section}.{key.value}", message="isn't text", cure=cure
                )
                raise PolicyError([problem]) from None
            yield str(key.value), Source(f"{file}: {owner}/{key.value}", data)


def _child(node: yaml.Node | None, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for key, value in pairs if key.value == name), None)


def _text(node: yaml.Node | None, *names: str) -> str:
    for name in names:
        node = _child(node, name)
    return str(node.value) if isinstance(node, yaml.ScalarNode) else ""
