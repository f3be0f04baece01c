"""`criproxy policy test`, and the examples that ship."""

import json

import pytest
from click.testing import CliRunner

from criproxy.core.errors import UserError
from criproxy.features.resize.cases_cli import test as command
from criproxy.features.resize.policy import ResizePolicy
from criproxy.policy.files import list_files
from tests.features.resize.samples import ROOT, install_example, policy
from tests.policy.samples import load

SHIPPED = ROOT / "policies" / "resize"
CEILING = policy("new.memoryLimit <= quantity('1Gi')", name="ceiling", message="needs a ticket")
GROW = "name: grow, old: {memoryLimit: 1Gi}, new: {memoryLimit: 2Gi}"


def run(*arguments):
    result = CliRunner().invoke(command, [str(argument) for argument in arguments], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*cases, policies=CEILING, name="a"):
        (tmp_path / f"{name}.yaml").write_text(policies)
        (tmp_path / f"{name}.cases.yaml").write_text("".join(f"- {{{case}}}\n" for case in cases))

    return write


@pytest.mark.parametrize("file", list_files(SHIPPED), ids=lambda file: file.name)
def test_each_example_passes_its_cases(file):
    assert file.read_text().startswith("# ")
    code, output = run(file)
    assert (code, output[:3]) == (0, "OK:"), output


def test_the_examples_load_together():
    assert len(load(SHIPPED).of(ResizePolicy)) == 12


def test_a_difference_is_readable_and_exits_non_zero(suite, cli):
    suite(f"{GROW}, expect: Declined", f"{GROW}, expect: Accepted")
    assert cli("policy", "test", ".", code=1).stdout == (
        "FAIL a.cases.yaml:2: grow\n"
        "     resize:   memory limit 1Gi -> 2Gi\n"
        "     expected: Accepted\n"
        "     got:      Declined: ResizePolicy ceiling declined resizing container app "
        "(memory limit 1Gi -> 2Gi): needs a ticket\n"
        "FAILED: 1 of 2 cases\n"
    )


@pytest.mark.parametrize(
    ("policies", "expectation", "words"),
    [
        (CEILING, "expect: Declined, policy: other", "expected: Declined by other"),
        (CEILING, "expect: Declined, message: too big", 'saying "too big"'),
        (policy("false", match={"pods": ["x"]}), "expect: Declined", "because no policy matches"),
        (policy("false", mode="Audit"), "expect: Accepted", "got:      WouldDecline"),
        (policy("usage.memory < 1.0"), "expect: Declined", "unknown, because the case doesn't give it"),
        (policy("pod.labels.a == ''", mode="Audit"), "expect: WouldDecline", "got:      Failed"),
    ],
    ids=range(6),
)
def test_what_counts_as_a_difference(suite, policies, expectation, words):
    suite(f"{GROW}, {expectation}", policies=policies)
    code, output = run("a.cases.yaml")
    assert code == 1
    assert words in output


def test_a_case_is_split_as_the_kubelet_splits_it(suite):
    both = "old: {cpuLimit: 1, memoryLimit: 1Gi}, new: {cpuLimit: 2, memoryLimit: 2Gi}"
    ratio = policy("new.memoryLimit == new.cpuLimit * quantity('1Gi')")
    suite(f"name: ratio, {both}, expect: Declined, message: (memory limit 1Gi -> 2Gi)", policies=ratio)
    assert run("-v", ".") == (0, "ok   a.cases.yaml:1: ratio\nOK: 1 case passed\n")


def test_a_sequence_goes_on_from_the_last_size_that_was_accepted(suite):
    resizes = [
        "{new: {cpuLimit: 2}, expect: Accepted}",
        "{after: 30s, new: {cpuLimit: 3}, expect: Declined}",
        "{after: 30s, new: {cpuLimit: 4}, expect: Declined}",
    ]
    rule = policy("sinceLastResize >= duration('1m')")
    suite(f"name: a, old: {{cpuLimit: 1}}, resizes: [{', '.join(resizes)}]", policies=rule)
    code, output = run(".")
    assert (code, output.splitlines()[:2]) == (
        1,
        ["FAIL a.cases.yaml:1: a (resize 3 of 3)", "     resize:   CPU limit 2 -> 4"],
    )


def test_a_case_gives_every_variable(suite):
    rules = policy(
        "[target.cpuRequest, target.cpuLimit, target.memoryRequest] == [0.0, 2.0, quantity('1Gi')]",
        "target.memoryLimit == new.memoryLimit && sinceLastResize == duration('90s')",
        "pod.qosClass == 'Burstable' && pod.priority == -5 && node.labels == {'pool': 'gpu'}",
        "[node.pressure.cpu, node.pressure.memory, node.pressure.io] == [1.0, 2.5, 0.0]",
    )
    suite(
        f"{GROW}, expect: Accepted, target: {{cpuLimit: 2, memoryRequest: 1Gi}}, sinceLastResize: 1m30s, "
        "pod: {qosClass: Burstable, priority: -5}, "
        "node: {labels: {pool: gpu}, pressure: {cpu: 1, memory: 2.5, io: 0}}",
        policies=rules,
    )
    assert run(".") == (0, "OK: 1 case passed\n")


def test_json_for_ci(suite):
    suite(f"{GROW}, expect: Declined", f"{GROW}, expect: Accepted")
    code, output = run(".", "-o", "json")
    report = json.loads(output)
    assert (code, report["passed"], report["failed"]) == (1, 1, 1)
    (resize,) = report["cases"][1].pop("resizes")
    assert report["cases"][1] == {"file": "a.cases.yaml", "line": 2, "name": "grow", "passed": False}
    assert resize.pop("got")["policy"] == "ceiling"
    assert resize == {
        "passed": False,
        "changes": ["memory limit 1Gi -> 2Gi"],
        "expected": {"verdict": "Accepted", "policy": None, "message": None},
    }


def test_cases_run_against_their_namesake_or_else_the_folder(suite, tmp_path):
    suite(f"{GROW}, expect: Declined")
    suite(f"{GROW}, expect: Accepted", policies=policy("true"), name="b")
    (tmp_path / "all.cases.yaml").write_text(f"{{{GROW}, expect: Declined, policy: ceiling}}")
    assert run(".") == (0, "OK: 3 cases passed\n")
    assert run("b.yaml") == (0, "OK: 1 case passed\n")
    assert run("b.cases.yaml", "--policies", ".")[0] == 1


def test_a_python_plugin_is_run(suite, tmp_path, cli, monkeypatch):
    install_example(tmp_path / ".site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / ".site"))
    suite(f"{GROW}, expect: Accepted", policies=policy(plugin={"name": "cooldown"}))
    result = cli("policy", "test", ".")
    assert (result.stdout, result.stderr) == ("OK: 1 case passed\n", "")


@pytest.mark.parametrize(
    ("cases", "policies", "words"),
    [
        ([f"{GROW}, expect: Decline"], CEILING, r"a.cases.yaml:1: expect .* did you mean Declined\?"),
        ([f"{GROW}, expect: Declined, usage: {{memory: 4GB}}"], CEILING, "usage.memory .* write 4Gi"),
        (["name: a, new: {cpuLimit: 1}, expect: Accepted"], CEILING, "old: missing"),
        ([f"{GROW}, expect: Accepted, scope: Pod, container: {{name: a}}"], CEILING, "has no container"),
        ([GROW], CEILING, "expect: missing"),
        ([f"{GROW}, resizes: [{{new: {{}}, expect: Accepted}}]"], CEILING, "can't stand beside resizes"),
        (["name: a, old: {}, resizes: [{after: 5, new: {}, expect: Accepted}]"], CEILING, "needs a unit"),
        ([], CEILING, "it has no cases"),
        ([f"{GROW}, expect: Accepted"], "", "has no ResizePolicy to test"),
        ([f"{GROW}, expect: Accepted"], policy("nonsense"), "unknown variable"),
    ],
    ids=range(10),
)
def test_bad_input_is_an_error_and_no_pass(suite, cases, policies, words):
    suite(*cases, policies=policies)
    with pytest.raises(UserError, match=words):
        run(".")


def test_finding_no_cases_is_an_error(tmp_path):
    (tmp_path / "a.yaml").write_text(CEILING)
    for path in (tmp_path, tmp_path / "a.yaml"):
        with pytest.raises(UserError, match="no test cases were found"):
            run(path)
