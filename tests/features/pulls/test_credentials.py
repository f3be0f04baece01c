import base64

import pytest

from criproxy.cri.v1 import cri_pb2 as cri

PAIR = base64.b64encode(b"ann:open sesame").decode()


@pytest.mark.parametrize(
    ("auth", "quoted"),
    [
        (cri.AuthConfig(username="ann", password="open sesame"), "open%20sesame"),
        (cri.AuthConfig(username="ann", password="open sesame"), PAIR),
        (cri.AuthConfig(auth=PAIR), "open sesame"),
        (cri.AuthConfig(auth="not base64 é"), "not base64 é"),
        (cri.AuthConfig(identity_token="tok3n"), "tok3n"),
    ],
)
async def test_a_secret_that_an_error_quotes_reaches_only_the_caller(rig, auth, quoted):
    rig.runtime.define_image("app", error=f'invalid auth: "{quoted}"')
    assert quoted in (await rig.pull("app", auth=auth)).message
    assert rig.view("app").error == 'invalid auth: "REDACTED"'
    assert quoted not in repr(rig.notices)
