"""Policies and plugins for the resize tests."""

import json
import shutil
import tomllib
from pathlib import Path

MI = 2**20
GI = 2**30
ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples" / "plugins"
SOCKET_PLUGIN = EXAMPLES / "grpc" / "budget.py"

NEVER_SHRINK = "new.memoryLimit >= old.memoryLimit"


def policy(*rules, name="p", message=None, **spec):
    """One YAML document. A rule is an expression, or a whole validation."""
    validations = [
        rule if isinstance(rule, dict) else {"expression": rule, "message": message} for rule in rules
    ]
    spec = {"timeout": "60s", **spec} | ({"validations": validations} if rules else {})
    document = {"apiVersion": "criproxy/v1", "kind": "ResizePolicy", "metadata": {"name": name}, "spec": spec}
    return f"---\n{json.dumps(document, indent=1)}\n"


def install(site, module, entry_points):
    """Lay a module out in `site` as an installer would."""
    metadata = site / f"{module.stem}-1.0.dist-info"
    metadata.mkdir(parents=True)
    shutil.copy(module, site)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module.stem}\nVersion: 1.0\n")
    lines = []
    for group, entries in entry_points.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def install_example(site):
    project = tomllib.loads((EXAMPLES / "python" / "pyproject.toml").read_text())["project"]
    install(site, EXAMPLES / "python" / "criproxy_cooldown.py", project["entry-points"])
