"""`policy check` and `policy test` on what kubectl, Helm and kustomize print."""

import base64
import json

import pytest
import yaml

from criproxy.policy.load import PolicyError, Source
from criproxy.policy.manifests import unwrap
from tests.features.resize.samples import policy
from tests.policy.samples import parse

SMALL = policy("new.cpuLimit <= 1.0", name="small")
CASE = "name: big\nold: {cpuLimit: 1}\nnew: {cpuLimit: 2}\nexpect: Declined\n"
#: None of this would pass as a policy file.
FOREIGN = (
    "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: a, name: a}\nspec: !tagged "
    + "[" * 50
    + "]" * 50
    + "\n"
    "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\ndata: {a.yaml: 'a: b', big: "
    + "x" * 2**21
    + "}\n"
)


def configmap(name="rules", **sections):
    sections = sections or {"data": {"small.yaml": SMALL}}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "namespace": "ops"},
        **sections,
    }


def listing(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


SHAPES = {
    "a ConfigMap": yaml.dump(configmap()),
    "as JSON": json.dumps(configmap(), indent="\t"),
    "from Windows": "\ufeff" + yaml.dump(configmap()).replace("\n", "\r\n"),
    "binary": yaml.dump(configmap(binaryData={"small.yaml": base64.b64encode(SMALL.encode()).decode()})),
    "a List": yaml.dump(listing({"apiVersion": "v1", "kind": "Secret"}, configmap())),
    "a List of policies": "# \u00e9\n" + yaml.dump(listing(*filter(None, yaml.safe_load_all(SMALL)))),
    "all of a chart": f"---\n# Source: a\n{FOREIGN}---\n# empty\n---\n{yaml.dump(configmap())}",
    "beside an empty ConfigMap": yaml.dump(configmap("criproxy", data=None)) + f"---\n{SMALL}",
}


@pytest.mark.parametrize("text", SHAPES.values(), ids=SHAPES)
def test_each_shape_gives_the_policies_of_the_plain_file(text):
    policies = parse(unwrap(Source("out", text.encode())).policies)
    assert policies.digest == parse([Source("plain", SMALL.encode())]).digest


def test_an_error_names_the_key_and_its_line():
    text = yaml.dump(configmap(data={"p.yaml": "apiVersion: criproxy/v1\nkind: Pull\n"}))
    with pytest.raises(PolicyError, match=r"^out: ops/rules/p\.yaml:2: kind"):
        parse(unwrap(Source("out", f"{FOREIGN}---\n{text}".encode())).policies)


def test_a_key_whose_bar_was_forgotten():
    with pytest.raises(PolicyError, match=r"data\.p\.yaml: isn't text; write a \|"):
        unwrap(Source("out", yaml.dump(configmap(data={"p.yaml": {"kind": "PullPolicy"}})).encode()))


def test_check_warns_of_a_key_that_isnt_read_and_a_plugin_that_isnt_installed(cli):
    text = yaml.dump(configmap(data={"p.yaml": policy(plugin={"name": "absent"}), "q.yamll": SMALL}))
    said = cli("policy", "check", "--strict", "-", input=text, code=1).stderr
    assert "the plugin absent isn't installed" in said
    assert "q.yamll: isn't read" in said


def test_cases_are_judged_by_the_whole_deployed_set_and_untested_policies_are_named(cli, folder):
    pool = policy("false", name="a-pool", nodeSelector={"matchLabels": {"pool": "gpu"}})
    data = {"small.yaml": SMALL, "pool.yaml": pool, "idle.yaml": policy("true", name="idle")}
    cases = f"{CASE}policy: small\n---\n{CASE}policy: a-pool\nnode: {{labels: {{pool: gpu}}}}\n"
    (folder / "all.cases.yaml").write_text(cases)
    beside = cli("policy", "test", folder, "--policies=-", "-ojson", input=yaml.dump(configmap(data=data)))
    inside = cli("policy", "test", "-", input=yaml.dump(configmap(data=data | {"all.cases.yaml": cases})))
    assert {key: json.loads(beside.stdout)[key] for key in ("passed", "untested")} == {
        "passed": 2,
        "untested": ["idle"],
    }
    assert ("OK: 2 cases" in inside.stdout, "ResizePolicy idle (" in inside.stderr) == (True, True)


def test_a_policy_file_with_no_cases_is_named(cli, folder):
    for name, text in (("small", SMALL), ("small.cases", CASE), ("idle", policy("true", name="idle"))):
        (folder / f"{name}.yaml").write_text(text)
    assert json.loads(cli("policy", "test", folder, "-ojson").stdout)["untested"] == ["idle"]
