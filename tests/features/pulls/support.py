"""What the tests of pulls share."""

import base64
import json

import grpc
import pytest

from tests.waiting import wait_for

MIB = 2**20
SECONDS = 60  # for a call that is expected to end


def policy(**spec):
    return json.dumps(
        {"apiVersion": "criproxy/v1", "kind": "PullPolicy", "metadata": {"name": "p"}, "spec": spec}
    )


def jwt(expiry):
    claims = base64.urlsafe_b64encode(json.dumps({"sub": "??>>", "exp": expiry}).encode()).decode()
    return f"e30.{claims.rstrip('=')}.signature"


def find(daemon, image):
    """The image's latest pull, live or recent, or None."""
    return next((p for p in reversed(daemon.client.pulls.list(recent=True)) if p.image == str(image)), None)


def wait_state(daemon, image, state, also=lambda pull: True):
    def there():
        pull = find(daemon, image)
        return pull and pull.state == state and also(pull) and pull

    try:
        return wait_for(there, f"{image} to be {state}")
    except TimeoutError as error:
        error.add_note(str(daemon.client.pulls.list(recent=True)))
        raise


def failure(future):
    with pytest.raises(grpc.RpcError) as caught:
        future.result(SECONDS)
    return caught.value.code(), caught.value.details()


def prepull(*images, name="model", **spec):
    spec = {"images": list(map(str, images)), **spec}
    return json.dumps(
        {"apiVersion": "criproxy/v1", "kind": "Prepull", "metadata": {"name": name}, "spec": spec}
    )
