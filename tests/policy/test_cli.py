import json

from criproxy import features
from criproxy.policy.schema import json_schema
from tests.policy.samples import fault, pull, resize


def test_check_lists_files_and_standard_input_as_one_set(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(pull())
    result = cli("policy", "check", tmp_path, "-", input=resize())
    assert result.stderr == ""
    assert result.stdout.startswith(
        f"PullPolicy default ({tmp_path}/a.yaml:1)\nResizePolicy memory (standard input:1)\nOK: 2 policies"
    )


def test_check_fails_with_each_problem_on_a_line(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(pull("largeAbove: 4GB\n  queueTimeout: 30"))
    first, second = cli("policy", "check", tmp_path, code=1).stderr.splitlines()
    assert first.endswith('a.yaml:5: spec.largeAbove = "4GB": not a Kubernetes quantity; write 4Gi')
    assert "a.yaml:6: spec.queueTimeout" in second


def test_check_warns_when_it_finds_nothing(cli, tmp_path):
    (tmp_path / "a.txt").write_text(pull())
    assert "no policies found" in cli("policy", "check", tmp_path).stderr


def test_warnings_fail_a_check_only_when_it_is_strict(cli):
    doubtful = resize(more="match: {namespaces: [Prod]}")
    warning = 'Warning: standard input:6: spec.match.namespaces[0] = "Prod": matches nothing'
    assert cli("policy", "check", "-", input=doubtful).stderr.startswith(warning)
    refused = cli("policy", "check", "--strict", "-", input=doubtful, code=1)
    assert (refused.stderr.startswith(warning), "OK" in refused.stdout) == (True, False)
    assert "--enable-faults" in cli("policy", "check", "--strict", "-", input=fault()).stderr


def test_schema(cli):
    assert json.loads(cli("policy", "schema").stdout) == json_schema(features.loader().kinds)
