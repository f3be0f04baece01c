import base64
import json
import re
import sys
import time
from contextlib import aclosing

import pytest
import yaml

from criproxy.core.errors import UserError
from criproxy.kube import credentials as module
from criproxy.kube.api import ApiError, timestamp
from criproxy.kube.client import HttpApi
from criproxy.kube.credentials import PluginFailed, load_credentials
from tests.kube.apiserver import write_kubeconfig

NOWHERE = "https://127.0.0.1:1"  # never dialled


def inline(data):
    return base64.b64encode(data).decode()


@pytest.fixture
def load(folder, authority, tls_server):
    def load(user=None, cluster=None):
        cluster = {"certificate-authority": "pki/ca.crt"} if cluster is None else cluster
        return load_credentials(write_kubeconfig(folder / "kubeconfig", tls_server.url, cluster, user))

    return load


async def ask(credentials, server):
    async with aclosing(HttpApi(credentials)) as api:
        await api.create("/x", {})
    return server.requests[-1]


def plugin(code):
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", code],
        }
    }


async def test_inline_certificates(load, authority, tls_server):
    pem = inline(authority.issue("me", "alice").read_bytes())
    credentials = load(
        {"client-certificate-data": pem, "client-key-data": pem},
        {"certificate-authority-data": inline(authority.certificate.read_bytes())},
    )
    assert (await ask(credentials, tls_server)).user == "alice"


AS_SAVED = {
    "JSON with tabs": lambda config: json.dumps(config, indent="\t").encode(),
    "wrapped base64": lambda config: re.sub(r"([\w+/]{64})", r"\1\\r\\n", json.dumps(config)).encode(),
    "folded base64": lambda config: re.sub(r"([\w+/]{64})", r"\1\n        ", yaml.dump(config)).encode(),
    "from Windows": lambda config: yaml.dump(config).replace("\n", "\r\n").encode("utf-16"),
    "a mark and an empty end": lambda config: (yaml.dump(config) + "---\n").encode("utf-8-sig"),
    "empty keys": lambda config: yaml.dump(config).replace("user:\n", "user:\n    token:\n").encode(),
}


@pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
async def test_a_kubeconfig_as_people_save_it(folder, authority, tls_server, save):
    pem = inline(authority.issue("me", "alice").read_bytes())
    path = write_kubeconfig(
        folder / "k",
        tls_server.url,
        {"certificate-authority-data": inline(authority.certificate.read_bytes())},
        {"client-certificate-data": pem, "client-key-data": pem},
    )
    path.write_bytes(save(json.loads(path.read_text())))
    assert (await ask(load_credentials(path), tls_server)).user == "alice"


@pytest.mark.parametrize("provided", [True, False])
def test_a_plugin_learns_of_the_cluster_if_it_asks(load, folder, authority, tls_server, provided):
    note = f"import os; open('{folder}/info', 'w').write(os.environ['KUBERNETES_EXEC_INFO'])"
    user = plugin(note + """; print('{"status": {"token": "t"}}')""")
    user["exec"]["provideClusterInfo"] = provided
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}
    load(user, {"certificate-authority": "pki/ca.crt", "extensions": [extension]})
    cluster = {
        "server": tls_server.url,
        "certificate-authority-data": inline(authority.certificate.read_bytes()),
        "config": {"audience": "us"},
    }
    assert json.loads((folder / "info").read_text())["spec"].get("cluster") == (cluster if provided else None)


async def test_a_token_file_is_watched(load, folder, tls_server):
    (folder / "token").write_text("first\n")
    credentials = load({"tokenFile": "token"})
    assert (await ask(credentials, tls_server)).authorization == "Bearer first"
    assert credentials.are_current()
    assert "first" not in repr(credentials)
    (folder / "token").write_text("the second\n")
    assert not credentials.are_current()


async def test_no_token_is_sent_in_the_clear(folder, server):
    credentials = load_credentials(
        write_kubeconfig(folder / "k", server.url + "/prefix/", user={"token": "t"})
    )
    request = await ask(credentials, server)
    assert (request.path, request.authorization) == ("/prefix/x", None)


@pytest.mark.parametrize(
    "cluster", [{}, {"certificate-authority": "pki/ca.crt", "tls-server-name": "other.test"}]
)
async def test_the_server_must_prove_who_it_is(load, tls_server, cluster):
    with pytest.raises(ApiError, match=r"TLS with .* failed: .*(certificate|mismatch)"):
        await ask(load({"token": "t"}, cluster), tls_server)
    assert tls_server.requests == []


async def test_unless_the_kubeconfig_waives_that(load, tls_server):
    assert (
        await ask(load({"token": "t"}, {"insecure-skip-tls-verify": True}), tls_server)
    ).authorization == "Bearer t"


async def test_a_plugins_token_lasts_until_it_expires_or_is_rejected(load, tls_server, monkeypatch):
    monkeypatch.setattr(module, "RENEWAL_SECONDS", 0)

    def issuing(seconds):
        status = {"token": "minted", "expirationTimestamp": timestamp(time.time() + seconds)}
        return plugin(f"print({json.dumps({'status': status})!r})")

    assert not load(issuing(-5)).are_current()
    credentials = load(issuing(3600))
    assert (await ask(credentials, tls_server)).authorization == "Bearer minted"
    assert credentials.are_current()
    tls_server.answer = lambda request: (401, {"message": "Unauthorized"})
    with pytest.raises(ApiError, match="401 Unauthorized"):
        await ask(credentials, tls_server)
    assert not credentials.are_current()


@pytest.mark.parametrize(
    ("code", "cause"), [("exit('CANARY')", "status 1"), ("print('CANARY')", "no ExecCredential")]
)
def test_a_failed_plugins_output_is_not_quoted(folder, code, cause):
    with pytest.raises(PluginFailed, match=cause) as error:
        load_credentials(write_kubeconfig(folder / "k", NOWHERE, user=plugin(code)))
    assert "CANARY" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "no current-context"),
        ("users:\n- token: 'CANARY\n", "isn't YAML at line 3"),
        ("- CANARY", "it isn't a mapping"),
        ("current-context: x", "no context named 'x'"),
        ({"server": ""}, "no valid server"),
        ({"server": "https://user:CANARY@127.0.0.1:1"}, "no valid server"),
        ({"server": "https://127.0.0.1:port"}, "no valid server"),
        ({"cluster": {"proxy-url": "ftp://CANARY"}}, "proxy-url isn't an http"),
        ({"cluster": {"proxy-url": "http://me:CANARY@host:port"}}, "proxy-url isn't an http"),
        pytest.param("[" * 100_000, "isn't YAML", id="deep"),
        ({"user": {"as": "CANARY"}}, "impersonation .as. isn't supported"),
        ({"cluster": {"certificate-authority-data": inline(b"CANARY")}}, "damaged"),
        ({"user": {"client-certificate": "gone.pem"}}, "gone.pem, and there is no such file"),
        ({"user": {"client-certificate-data": inline(b"CANARY")}}, "damaged"),
        ({"user": {"client-key-data": "CANARY!"}}, "Invalid base64"),
        ({"user": {"token": "CANARY\r\nX: y"}}, "its token has a space"),
    ],
)
def test_a_bad_kubeconfig_is_explained_and_never_quoted(folder, content, cause):
    path = folder / "kubeconfig"
    if isinstance(content, dict):
        write_kubeconfig(path, **{"server": NOWHERE} | content)
    elif content is not None:
        path.write_text(content)
    with pytest.raises(UserError, match=f"can't use the kubeconfig {path}: .*{cause}") as error:
        load_credentials(path)
    assert "CANARY" not in str(error.value)
