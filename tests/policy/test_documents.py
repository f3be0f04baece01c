from typing import Literal

import pytest
from pydantic import Field, field_validator

from criproxy.policy.documents import read_documents
from criproxy.policy.model import FreeForm, Invalid, Model
from criproxy.policy.problems import PolicyError


class Step(Model):
    word: str
    repeat_count: int = Field(default=1, ge=1)


class Plan(Model):
    steps: tuple[Step, ...] = Field(default=(), min_length=1)
    mode: Literal["Fast", "Safe"] = "Safe"
    dry: bool = False
    ratio: float = 1
    config: FreeForm = Field(default={})

    @field_validator("steps")
    @classmethod
    def _no_stop(cls, steps):
        for index, step in enumerate(steps):
            if step.word == "stop":
                raise Invalid("can't stop", "go on", at=(index, "word"))
            if step.word == "plain":
                raise ValueError("a plain error")
        return steps


def plan(text):
    return read_documents("f", text.encode())[0].validate(Plan)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("steps:\n- word: go\n- word: stop\n", 'f:3: steps[1].word = "stop": can\'t stop; go on'),
        ("\nsteps: [{word: plain}]", "f:2: steps: a plain error"),
        ("steps:\n- word: go\n- repeatCount: 2\n", "f:3: steps[1].word: missing; add this key"),
        ("steps:\n- {}\n", "f:2: steps[0].word: missing; add this key"),
        ("steps:\n- repeatCount: 2\n  word:\n", "f:3: steps[0].word: missing; add this key"),
        ("steps: []", "f:1: steps: too few items; give at least 1"),
        (
            "steps:\n- word: a\n  repeat_count:\n",
            "f:3: steps[0].repeat_count: unknown key; did you mean repeatCount?",
        ),
        ("steps: [{word: a, x: b}]", 'f:1: steps[0].x = "b": unknown key; use one of word, repeatCount'),
        (
            "steps: [{word: a, repeatCount: 0}]",
            'f:1: steps[0].repeatCount = "0": too small; it must be at least 1',
        ),
        ("mode: fast", 'f:1: mode = "fast": unknown value; did you mean Fast?'),
        ("dry: maybe", 'f:1: dry = "maybe": expected a boolean; write true or false'),
        ("ratio: nan", 'f:1: ratio = "nan": expected a number; write it like 60 or 0.5, without a unit'),
        ('mode: "\\e[2J\\n"', 'f:1: mode = "\\x1b[2J\\n": unknown value; use one of Fast, Safe'),
    ],
)
def test_a_problem_has_file_line_field_value_and_cure(text, expected):
    with pytest.raises(PolicyError) as caught:
        plan(text)
    assert str(caught.value) == expected


@pytest.mark.parametrize("count", ["true", "1.5", "[1]", "2x"])
def test_only_a_whole_number_is_a_count(count):
    with pytest.raises(PolicyError, match="expected a whole number"):
        plan(f"steps: [{{word: a, repeatCount: {count}}}]")


def test_each_field_converts_its_own_scalar():
    result = plan("{steps: [{word: 010, repeatCount: '3'}], dry: 'true', ratio: '0.5', mode: null}")
    assert result == Plan(steps=[Step(word="010", repeat_count=3)], dry=True, ratio=0.5)
    assert type(result.steps[0].word) is str


def test_free_form_values_get_json_types():
    config = plan("config: {a: [1, 1.5, 1e3, true, null], b: ['1', 'true', on, 010, 4Gi]}").config
    assert repr(config) == "{'a': [1, 1.5, 1000.0, True, None], 'b': ['1', 'true', 'on', '010', '4Gi']}"
    assert type(config["b"][2]) is str


def test_a_list_at_the_top_holds_documents():
    documents = read_documents("f", b'[\n{"a": "b"},\n{"c": "d"}\n]')
    assert [(raw.line, raw.value) for raw in documents] == [(2, {"a": "b"}), (3, {"c": "d"})]
