"""The credentials that the kubelet has for all pods: its config.json, and its credential provider programs.

Everything here blocks. No answer is kept, so a program runs once for each image that is fetched.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import msgspec

from criproxy.core.configs import read_yaml
from criproxy.core.errors import UserError
from criproxy.core.programs import ProgramFailed, output_of
from criproxy.core.state import read_start
from criproxy.features.pulls.ahead.keyring import Entry, entries_in, matches
from criproxy.node.root import MAX_FILE_BYTES

#: As long as the kubelet allows.
PROGRAM_SECONDS = 60.0

Source = tuple[str, Callable[[], Mapping[str, Entry]]]


class _Variable(msgspec.Struct):
    name: str
    value: str = ""


class _Provider(msgspec.Struct, rename="camel"):
    name: str
    api_version: str
    match_images: list[str]
    args: list[str] | None = None
    env: list[_Variable] | None = None
    #: With these it answers for one service account, so its images aren't for all pods.
    token_attributes: object = None


class _Response(msgspec.Struct):
    auth: dict[str, Entry] | None = None


def sources(flags: Mapping[str, str], repository: str) -> Iterator[Source]:
    """Each with its name, by the kubelet's flags. This and they raise UserError, which quotes no secret."""
    docker_config = Path("/", flags.get("root-dir", "/var/lib/kubelet"), "config.json")
    if os.path.isfile(docker_config):
        yield str(docker_config), partial(_read, docker_config)
    if not (name := flags.get("image-credential-provider-config")):
        return
    config, programs = Path("/", name), Path("/", flags.get("image-credential-provider-bin-dir", ""))
    in_folder = (path for path in config.glob("*") if path.suffix in (".json", ".yaml", ".yml"))
    for path in sorted(in_folder) or [config]:
        try:
            providers = msgspec.convert(read_yaml(path).get("providers"), list[_Provider])
        except (ValueError, msgspec.MsgspecError) as error:
            raise UserError(f"can't read {path}: {error}") from None
        for each in providers:
            if any(matches(one, repository) for one in each.match_images):
                yield f"the credential provider {each.name}", partial(_ask, programs, each, repository)


def _read(path: Path) -> Mapping[str, Entry]:
    try:
        return entries_in(read_start(path, MAX_FILE_BYTES))
    except OSError as error:
        raise UserError(f"it can't be read: {error.strerror}") from None


def _ask(programs: Path, provider: _Provider, repository: str) -> Mapping[str, Entry]:
    if provider.token_attributes is not None:
        raise UserError("it needs the token of a pod's service account")
    request = {"apiVersion": provider.api_version, "kind": "CredentialProviderRequest", "image": repository}
    command: list[str | Path] = [programs / provider.name, *(provider.args or ())]
    variables = {variable.name: variable.value for variable in provider.env or ()}
    try:
        output = output_of(command, variables, PROGRAM_SECONDS, msgspec.json.encode(request))
        return msgspec.json.decode(output, type=_Response).auth or {}
    except ProgramFailed as error:
        cause = str(error)
    except (ValueError, msgspec.MsgspecError):
        cause = "printed no CredentialProviderResponse"
    raise UserError(f"it {cause}")
