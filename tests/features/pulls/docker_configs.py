"""Spellings of a config.json, each with whether the kubelet gets the account from it. A real one confirms."""

import base64

_GOOD = '"HOST": {"username": "USER", "password": "PASS"}'
CONFIGS = {
    "any-case": ('{"AUTHS": {"HOST": {"UserName": "USER", "Password": "PASS"}}}', True),
    "auth-wins": ('{"auths": {"http://HOST/v2/": {"auth": "BOTH\\r\\n", "password": "old"}}}', True),
    "no-padding": ('{"auths": {"HOST": {"auth": "BARE"}}}', True),
    "last-field": ('{"auths": {"HOST": {"username": "old", "USERNAME": "USER", "password": "PASS"}}}', True),
    "nulls": ('{"auths": {"a": null, "HOST": {"auth": "BOTH", "auth": null, "email": null}}}', True),
    "auths-add-up": (f'{{"auths": {{{_GOOD}}}, "Auths": {{"a": {{}}}}}}', True),
    "other-fields": (f'{{"auths": {{{_GOOD}}}, "credsStore": "\xff\\ud800", "n": {"9" * 300}}}', True),
    "null-clears": (f'{{"auths": {{{_GOOD}}}, "auths": null}}', False),
    "last-entry": (f'{{"auths": {{{_GOOD}, "HOST": {{}}}}}}', False),
    "old-form": (f"{{{_GOOD}}}", False),
    "bad-neighbour": (f'{{"auths": {{{_GOOD}, "a": {{"auth": "no base64"}}}}}}', False),
    "space-in-auth": ('{"auths": {"HOST": {"auth": " BOTH"}}}', False),
    "bad-email": ('{"auths": {"HOST": {"auth": "BOTH", "email": 1}}}', False),
    "bad-headers": (f'{{"auths": {{{_GOOD}}}, "HttpHeaders": {{"a": 1}}}}', False),
    "not-a-number": (f'{{"auths": {{{_GOOD}}}, "n": NaN}}', False),
    "byte-order-mark": (f'\xef\xbb\xbf{{"auths": {{{_GOOD}}}}}', False),
}


def filled(config, host, username, password):
    both = base64.b64encode(f"{username}:{password}".encode()).decode()
    words = {
        '"USER"': f'"{username}"',
        "PASS": password,
        "HOST": host,
        "BOTH": both,
        "BARE": both.rstrip("="),
    }
    for word, value in words.items():
        config = config.replace(word, value)
    return config.encode("latin-1")
