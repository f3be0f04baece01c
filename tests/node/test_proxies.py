import pytest

from criproxy.node.proxies import proxy_for

PROXY = "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    ("server", "exempt", "proxied"),
    [
        ("localhost", [""], []),
        ("127.8.0.1:6443", [""], []),
        ("[::1]", [""], []),
        ("[::ffff:127.0.0.1]", [""], []),
        (
            "API.corp.example:6443",
            ["*", "a, *", "example", ".corp.example", "*.corp.example", " API.Corp.example ", "example:6443"],
            [
                "",
                ",",
                "orp.example",
                ".api.corp.example",
                "example:443",
                "*example",
                "*:6443",
                ":6443",
                "0.0.0.0/0",
            ],
        ),
        (
            "api.example",
            ["api.example:443", "api.example:"],
            ["api.example:80", "https://api.example", "api.example."],
        ),
        (
            "10.1.2.3:6443",
            ["10.1.2.3", "10.1.2.3:6443", "10.0.0.0/8", "10.1.9.9/16", "010.001.0.0/16", "::ffff:10.1.2.3"],
            ["10.1.2.3:443", "10.2.0.0/16", ".2.3", "10.1.*", "10.0.0.0/255.0.0.0", "10.0.0.0/33", "::/0"],
        ),
        (
            "[fd00::1]:6443",
            ["fd00:0::1", "[fd00::1]:6443", "fd00::/8"],
            ["[fd00::1]", "[fd00::1]:1", "fe00::/8"],
        ),
    ],
)
def test_what_no_proxy_exempts(server, exempt, proxied):
    found = {
        rule: proxy_for(f"https://{server}", {"HTTPS_PROXY": PROXY, "no_proxy": rule})
        for rule in exempt + proxied
    }
    assert found == dict.fromkeys(exempt) | dict.fromkeys(proxied, PROXY)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"https_proxy": PROXY}, PROXY),
        ({"HTTPS_PROXY": PROXY, "https_proxy": "other"}, PROXY),
        ({"HTTPS_PROXY": "", "https_proxy": PROXY}, PROXY),
        ({"HTTPS_PROXY": PROXY, "NO_PROXY": "other", "no_proxy": "*"}, PROXY),
        ({"HTTP_PROXY": PROXY, "ALL_PROXY": PROXY, "Https_Proxy": PROXY}, None),
        ({"HTTPS_PROXY": "proxy.invalid:3128"}, PROXY),
        ({"HTTPS_PROXY": "me:p%40ss@10.0.0.1:1/"}, "http://me:p%40ss@10.0.0.1:1"),
        ({"HTTPS_PROXY": "SOCKS5://p:1"}, "socks5://p:1"),
        ({"HTTPS_PROXY": "http://me:100%@p:1"}, None),
        ({"HTTPS_PROXY": "p:port"}, None),
    ],
)
def test_which_variable_counts(variables, expected):
    assert proxy_for("https://api.example", variables) == expected


def test_plain_http_has_a_variable_of_its_own():
    assert proxy_for("http://api.example", {"http_proxy": PROXY, "HTTPS_PROXY": "other"}) == PROXY
