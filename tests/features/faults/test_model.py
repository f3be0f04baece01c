"""What a Fault document accepts, and what it says about the rest."""

from pathlib import Path

import pytest

from criproxy.cri.methods import METHODS
from criproxy.features.faults.policy import VITAL_METHODS, Fault, parse_code
from criproxy.policy.load import PolicyError, Source
from criproxy.relay.call import Code, Method, Shape
from tests.features.faults.documents import fault
from tests.policy.samples import load, parse

ROOT = Path(__file__).parents[3]


def covered(*methods, **spec):
    spec = fault("f", *methods, **spec or {"hold": True}).spec
    return {name for name, method in METHODS.items() if spec.covers(method)}


@pytest.mark.parametrize("code", list(Code)[1:])
def test_codes_in_every_spelling(code):
    for spelling in (code.label, code.name, code.name.lower(), str(code.value)):
        assert parse_code(spelling) is code


def test_wildcards_spare_the_vital_methods_unless_they_are_named():
    assert covered() == covered("*") == METHODS.keys() - VITAL_METHODS
    assert covered("*", "Status") == METHODS.keys() - VITAL_METHODS | {"Status"}
    assert covered("ListContainer*") == {"ListContainerStats", "StreamContainerStats"}


def test_a_pattern_is_for_the_short_name_unless_it_is_a_path():
    assert covered("*Runtime*") == {"RuntimeConfig", "UpdateRuntimeConfig"}
    assert covered("/runtime.v1.ImageService/*Image") == {"PullImage", "RemoveImage"}
    assert covered("/runtime.v1.ImageService/PullImage") == {"PullImage"}


def test_unknown_methods_are_covered_by_their_path_and_by_wildcards():
    new, old = (Method(path, path, Shape.UNKNOWN) for path in ("/a.B/New", "/runtime.v1alpha2.R/Version"))
    assert fault("f", "/a.B/New", hold=True).spec.covers(new)
    assert fault("f", hold=True).spec.covers(new)
    assert not fault("f", hold=True).spec.covers(old)


def test_a_stream_fault_covers_only_streams():
    assert covered("*Event*", "*Image*", stream={"action": "Drop"}) == {"GetContainerEvents", "StreamImages"}


@pytest.mark.parametrize(
    ("methods", "spec", "said"),
    [
        (["PulImage"], {"hold": True}, 'methods[0] = "PulImage": unknown method; did you mean PullImage?'),
        (["pullimage"], {"hold": True}, "did you mean PullImage?"),
        (["Zap*"], {"hold": True}, "matches no CRI method"),
        (["Vers*"], {"hold": True}, "name Version outright"),
        ([], {"hold": True, "match": {"methods": []}}, "too few items"),
        ([], {}, "the fault does nothing"),
        ([], {"error": {"code": "Unavailible"}}, "did you mean Unavailable?"),
        ([], {"error": {"code": "OK"}}, "never fakes a success"),
        ([], {"error": {"code": 17}}, "not a gRPC code"),
        ([], {"error": {"message": "x" * 20_000}}, "too long"),
        ([], {"hold": True, "times": 0}, "at least 1"),
        ([], {"hold": True, "skip": 10**30}, "too large"),
        ([], {"hold": True, "probability": 1.5}, "at most 1"),
        ([], {"delay": 5}, "needs a unit"),
        (["PullImage"], {"stream": {"action": "Drop"}}, "doesn't stream"),
        ([], {"stream": {"action": "Delay"}}, "add delay or hold"),
        ([], {"stream": {"action": "Drop"}, "error": {}}, "Drop sends no error"),
        ([], {"stream": {"action": "Fail"}, "when": "After"}, "is for whole calls"),
    ],
)
def test_mistakes_are_located_and_explained(methods, spec, said):
    with pytest.raises(PolicyError, match=r"^f\.json:\d+: ") as caught:
        fault("f", *methods, **spec)
    assert said in str(caught.value)


def test_the_scenarios_load_together_survive_a_dump_and_are_each_tested_on_a_node():
    folder = ROOT / "policies" / "faults"
    faults = load(folder).of(Fault)
    assert [item.name for item in faults] == sorted(path.stem for path in folder.iterdir())
    assert len(faults) == 15
    node_tests = "".join(path.read_text() for path in ROOT.glob("tests/real/test_faults*.py"))
    for item in faults:
        assert parse([Source("dump", item.model_dump_json().encode())]).of(Fault) == (item,)
        assert f'"{item.name}"' in node_tests
