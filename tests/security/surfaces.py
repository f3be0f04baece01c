"""Everything that a daemon shows or keeps, and canaries to look for in it."""

import base64
import subprocess
from urllib.parse import quote

import grpc
from click.testing import CliRunner

from criproxy.admin.v1 import daemon_pb2, events_pb2, faults_pb2, pulls_pb2, resizes_pb2, starts_pb2
from criproxy.cli.main import criproxy
from criproxy.relay.options import CHANNEL_OPTIONS
from tests.real.harness import find_program

FAULT = "everything"
_REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "DEADLINE_EXCEEDED")
_REQUESTS = {
    "ListPulls": pulls_pb2.ListPullsRequest(recent=True),
    "Watch": events_pb2.WatchEventsRequest(no_follow=True),
    "WaitCalls": daemon_pb2.WaitCallsRequest(filter={"pod": "nobody"}, timeout_seconds=0),
    "GetFault": faults_pb2.GetFaultRequest(name=FAULT),
    "WaitFault": faults_pb2.WaitFaultRequest(name=FAULT, hits=1, timeout_seconds=0.01),
    "ReleaseFault": faults_pb2.ReleaseFaultRequest(name=FAULT),
    "DeleteFault": faults_pb2.DeleteFaultRequest(name=FAULT),
}


def canary(name):
    return f"canary-{name}-7f3a9c1e"


def spellings(secret):
    """Plain, in a URL, and in base64 at each of the three offsets that it may have in a longer text."""
    yield secret
    yield quote(secret, safe="")
    for offset in range(3):
        yield base64.b64encode(bytes(offset) + secret.encode()).decode()[4:-4]


def leaks(secrets, surfaces):
    """The places where a secret shows, each with the text around it."""
    found = {}
    for place, text in surfaces.items():
        for secret in secrets:
            for at in (text.find(spelling) for spelling in spellings(secret)):
                if at >= 0:
                    found[place, secret] = text[max(0, at - 80) : at + 40]
    return found


def admin_replies(daemon):
    """The raw answer to every admin RPC, those added later included. It ends by deleting the faults."""
    replies = {}
    with grpc.insecure_channel(f"unix://{daemon.admin_socket}", CHANNEL_OPTIONS) as channel:
        for module in (daemon_pb2, events_pb2, pulls_pb2, resizes_pb2, starts_pb2, faults_pb2):
            for service in module.DESCRIPTOR.services_by_name.values():
                for name in service.methods_by_name:
                    request = _REQUESTS[name].SerializeToString() if name in _REQUESTS else b""
                    call = channel.unary_stream(f"/{service.full_name}/{name}")(request, timeout=60)
                    replies[name] = _answer(call, endless=name == "WatchPulls")
    return replies


def _answer(call, endless):
    try:
        return (next(call) if endless else b"".join(call)).decode("latin-1")
    except grpc.RpcError as error:
        if error.code().name not in _REFUSALS:
            raise
        return error.details()
    finally:
        call.cancel()


def listings(daemon):
    """The commands that only look, and end by themselves. The doctor is kept within the test's folder."""
    doctor = f"doctor --root={daemon.policies_dir}"
    return (
        "status",
        "calls",
        "pulls --all",
        "resizes",
        "explain",
        "events --no-follow",
        "fault list",
        "reload",
        doctor,
    )


def command_outputs(daemon, commands=None, styles=("table", "json", "yaml")):
    """In this process, which is far quicker."""
    outputs = {}
    for command in commands or listings(daemon):
        for style in styles:
            arguments = [*command.split(), f"--admin-socket={daemon.admin_socket}", "-o", style]
            result = CliRunner().invoke(criproxy, arguments, color=True, catch_exceptions=False)
            assert result.exit_code == (1 if command.startswith("doctor") else 0), result.output
            outputs[f"{command} -o {style}"] = result.output
    return outputs


def files(daemon):
    paths = [daemon.log_path, *(path for path in daemon.state_dir.rglob("*") if path.is_file())]
    return {path.name: path.read_text(errors="replace") for path in paths}


def promtool_complaints(page):
    command = [find_program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=page, text=True, capture_output=True)
    return result.stdout + result.stderr + (f"exit status {result.returncode}" if result.returncode else "")
