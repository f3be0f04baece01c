import os
from pathlib import Path

import pytest

from criproxy.node.root import Root


@pytest.mark.parametrize("target", ["/run", "../run", "../../../../run", "/../run"])
def test_links_never_lead_out_of_the_root(node, target):
    node.path("/var/run").symlink_to(target)
    assert Root(node.root).locate(Path("/var/run/a.sock")) == node.root / "run/a.sock"


def test_what_would_never_end_is_not_read(node):
    node.path("/loop").symlink_to("/loop")
    os.mkfifo(node.path("/pipe"))
    node.write("/huge", "x" * (2 << 20))
    for name, cause in {
        "/loop": "No such file",
        "/pipe": "Not a regular file",
        "/huge": "Larger than",
    }.items():
        with pytest.raises(OSError, match=cause):
            Root(node.root).read(Path(name))
