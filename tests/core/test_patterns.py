import pytest

from criproxy.core.errors import UserError
from criproxy.core.patterns import pod_filter
from criproxy.core.subject import Pod

PODS = [Pod("default", "web", "1"), Pod("shop", "web", "2"), Pod("shop", "db-1", "3"), None]


@pytest.mark.parametrize(
    ("pods", "namespaces", "chosen"),
    [
        ("", "", "default/web shop/web shop/db-1 None"),
        ("web", "", "default/web shop/web"),
        ("default/web", "", "default/web"),
        ("w*", "", "default/web shop/web"),
        ("*/web", "", "default/web shop/web"),
        ("sh?p/*", "", "shop/web shop/db-1"),
        ("d*", "", "shop/db-1"),
        ("db-[0-4]", "", "shop/db-1"),
        (["", "default/web", "db-*"], "", "default/web shop/db-1"),
        ("web", "s*", "shop/web"),
        ("default/web", "shop", ""),
        ((), ["shop"], "shop/web shop/db-1"),
    ],
)
def test_a_pod_is_a_name_with_or_without_its_namespace(pods, namespaces, chosen):
    assert [*map(str, filter(pod_filter(pods, namespaces), PODS))] == chosen.split()


@pytest.mark.parametrize("pod", ["/web", "shop/", "shop/web/app", "x" * 513])
def test_anything_else_is_refused(pod):
    with pytest.raises(UserError, match=r"NAMESPACE/NAME|at most"):
        pod_filter(pod)
