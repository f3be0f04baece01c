"""The filters of containerd's own API: `ref~=abc`, `id==x,labels."a/b"`. Any one filter may match."""

import re
from collections.abc import Mapping, Sequence

from criproxy.relay.call import CallError, Code

_TERM = re.compile(r'((?:"[^"]*"|[\w.])+)(?:(==|!=|~=)(?:"([^"]*)"|([^,"]+)))?(?:,|$)')


def matches(filters: Sequence[str], fields: Mapping[str, str]) -> bool:
    return not filters or any(_matches_all_terms(text, fields) for text in filters)


def _matches_all_terms(text: str, fields: Mapping[str, str]) -> bool:
    if _TERM.sub("", text):
        raise CallError(Code.INVALID_ARGUMENT, f"filters: cannot parse {text!r}")
    # Every term is tried, so that a bad one is found whatever the fields are.
    results = [
        _holds(fields.get(name.replace('"', "")), operator, quoted or bare)
        for name, operator, quoted, bare in _TERM.findall(text)
    ]
    return all(results)


def _holds(value: str | None, operator: str, wanted: str) -> bool:
    match operator:
        case "==":
            return value == wanted
        case "!=":
            return value != wanted
        case "~=":
            try:
                return re.search(wanted, value or "") is not None
            except re.error as error:
                raise CallError(Code.INVALID_ARGUMENT, f"filters: cannot parse {wanted!r}: {error}") from None
    return value is not None
