"""What Kubernetes allows in names and labels. Each check yields a warning for what no pod can have."""

import functools
import re
from collections.abc import Iterator

from criproxy.policy.problems import Caution, FieldPath

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*"
_LABEL_TEXT = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_RULE = "up to 63 letters, digits, -, _ and ., with a letter or digit at each end"
_PATH_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_DIGEST = r"sha(?:256:[0-9a-f]{64}|384:[0-9a-f]{96}|512:[0-9a-f]{128})"
_HOST = r"(?:[-.A-Za-z0-9]+|\[[0-9A-Fa-f:]+\])(?::\d+)?"
_IMAGE = (
    rf"{_DIGEST}|(?!sha256:)(?:{_HOST}/)?{_PATH_PART}(?:/{_PATH_PART})*(?::\w[\w.-]{{0,127}})?(?:@{_DIGEST})?"
)
#: An image reference from left to right: from each place, which characters lead to which next place.
_IMAGE_STEPS = {
    "start": {r"[A-Za-z0-9]": "host", r"\[": "address", r"[a-z0-9]": "name"},
    "host": {r"[-.A-Za-z0-9]": "host", ":": "port", "/": "part"},
    "address": {r"[0-9A-Fa-f:]": "address", r"\]": "host"},
    "port": {r"\d": "port", "/": "part"},
    "part": {r"[a-z0-9]": "name"},
    "name": {r"[-._a-z0-9]": "name", "/": "part", ":": "colon", "@": "algorithm"},
    "colon": {r"\w": "tag"},
    "tag": {r"[-.\w]": "tag", "@": "algorithm"},
    "algorithm": {r"[a-z0-9]": "algorithm", ":": "digest"},
    "digest": {r"[0-9a-f]": "digest"},
}
#: An image could be called so, but hardly is.
_DOMAIN = r"[-.a-z0-9]+\.(?:com|io|net|org|internal|local|example)|[-.a-z0-9]*\b(?:pkg\.dev|ecr\.aws)"
_REGISTRY = rf"(?:localhost|\d+(?:\.\d+){{3}}|(?:\*\.)?(?:{_DOMAIN}))(?::\d{{3,5}})?"
#: By the key in `match`: what it names, the form, the longest, and the punctuation allowed.
_NAMES = {
    "namespaces": ("namespace", _DNS_LABEL, 63, "-"),
    "pods": ("pod", _DNS_NAME, 253, "- or ."),
    "containers": ("container", _DNS_LABEL, 63, "-"),
}


def check_name(key: str, pattern: str, at: FieldPath) -> Iterator[Caution]:
    what, form, longest, marks = _NAMES[key]
    example = re.sub(r"[*?]", "a", pattern)  # if any name fits the pattern, one of this form does
    fits = len(pattern.replace("*", "")) <= longest
    if fits and re.fullmatch(form, example):
        return
    if fits and re.fullmatch(form, example.lower()):
        cure = f"write {pattern.lower()}"
    elif "/" in pattern:
        cure = f"write the {what}'s name alone; namespaces, pods and containers each have their own key"
    else:
        cure = f"use up to {longest} lower-case letters, digits and {marks}, with no {marks} at either end"
    yield Caution(f"matches nothing, because no {what} can have such a name", cure, at)


def check_image(pattern: str, at: FieldPath) -> Iterator[Caution]:
    message = "matches nothing, because no image can have such a name"
    # Capitals may stand in a host and a tag, and so anywhere after a wildcard.
    head = re.split(r"[*?]", pattern)[0]
    host, slash, path = head.partition("/")
    may_be_host = not slash and head != pattern and (":" not in host or re.search(r"[.\[]", host))
    repository = "" if may_be_host else re.split("[:@]", path if slash else host)[0]
    if "://" in pattern:
        yield Caution(message, f"write {pattern.partition('://')[2]}", at)
    elif re.search(r"^[/:@]|/[/:@]|[/:@]$", pattern):
        yield Caution(message, "fill in the empty part, or write * there", at)
    elif repository != repository.lower():
        yield Caution(message, "write the repository in lower case", at)
    elif head == pattern and not re.fullmatch(_IMAGE, pattern):
        yield Caution(message, "write [HOST/]NAME[:TAG][@DIGEST] with the whole digest, or end it in *", at)
    elif head != pattern and not _may_fit_an_image(pattern):
        yield Caution(message, "write [HOST[:PORT]/]NAME[:TAG][@DIGEST], with NAME in lower case", at)


def check_not_registry(pattern: str, at: FieldPath) -> Iterator[Caution]:
    if re.fullmatch(_REGISTRY, pattern):
        yield Caution("names a registry, but matches none of its images", f"write {pattern}/*", at)


def _may_fit_an_image(pattern: str) -> bool:
    places = functools.reduce(_step, pattern, frozenset({"start"}))
    return not places.isdisjoint({"name", "tag", "digest"})


@functools.lru_cache(4096)
def _step(places: frozenset[str], character: str) -> frozenset[str]:
    if character == "*":
        more = places | _step(places, "?")
        return more if more == places else _step(more, "*")
    ways = (way for place in places for way in _IMAGE_STEPS[place].items())
    return frozenset(place for form, place in ways if character == "?" or re.fullmatch(form, character))


def check_label_key(key: str, at: FieldPath) -> Iterator[Caution]:
    prefix, slash, name = key.rpartition("/")
    if key.startswith(("io.kubernetes.pod.", "io.kubernetes.container.")):
        cure = "match by namespaces, pods or containers"
        yield Caution("this is a label of the runtime's, which selectors don't see", cure, at)
    elif not re.fullmatch(_LABEL_TEXT, name) or (
        slash and not (len(prefix) <= 253 and re.fullmatch(_DNS_NAME, prefix))
    ):
        cure = _label_cure(key, f"use {_LABEL_RULE}, after any lower-case prefix such as example.com/")
        yield Caution("no pod or node can have this label key", cure, at)


def check_label_value(value: str, at: FieldPath) -> Iterator[Caution]:
    if value and not re.fullmatch(_LABEL_TEXT, value):
        yield Caution(
            "no pod or node can have this label value", _label_cure(value, f"use {_LABEL_RULE}"), at
        )


def _label_cure(text: str, otherwise: str) -> str:
    if re.search(r"<no value>|<nil>|\{\{|\$[{(A-Z]|%!", text):
        return "give the template its value"
    if re.search(r"[*?|,]", text):
        return "a selector takes no patterns, so list each value under the operator In, or use Exists"
    return otherwise
