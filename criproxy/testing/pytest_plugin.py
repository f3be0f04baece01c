"""The `criproxy` fixture.

pytest loads this in every project that has the package installed. So it imports nothing of ours until a
test asks for the fixture, and has no hook that runs for other tests.
"""

from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from criproxy.testing.proxy import Proxy

_OPTIONS = ("runtime_endpoint", "admin_socket", "policies", "flags")
_LOG_TAIL_CHARACTERS = 8000


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("criproxy")
    group.addoption(
        "--criproxy-runtime-endpoint",
        metavar="ENDPOINT",
        help="Start the criproxy fixture's daemon before this runtime, not before a simulated one.",
    )
    group.addoption(
        "--criproxy-admin-socket",
        metavar="PATH",
        help="Attach the criproxy fixture to the daemon that runs at this admin socket.",
    )


@pytest.fixture
def criproxy_options(pytestconfig: pytest.Config) -> dict[str, Any]:
    """Override or parametrize this to give `admin_socket`, or `runtime_endpoint`, `policies` and `flags`."""
    given = {
        name: pytestconfig.getoption(f"criproxy_{name}") for name in ("runtime_endpoint", "admin_socket")
    }
    return {name: value for name, value in given.items() if value is not None}


# Named apart from the function, which would otherwise hide the package in this module.
@pytest.fixture(name="criproxy")
def criproxy_fixture(pytestconfig: pytest.Config, criproxy_options: Mapping[str, Any]) -> "Iterator[Proxy]":
    """A criproxy.testing.Proxy: `with criproxy.fault("PullImage", error="NotFound"): ...`."""
    from criproxy.core.errors import UserError

    with ExitStack() as stack:
        try:
            proxy = stack.enter_context(_open(criproxy_options))
        except UserError as error:
            raise pytest.fail.Exception(f"criproxy: {error}", pytrace=False) from None
        watcher = _Watcher(proxy, started="admin_socket" not in criproxy_options)
        pytestconfig.pluginmanager.register(watcher)
        stack.callback(pytestconfig.pluginmanager.unregister, watcher)
        yield proxy


def _open(options: Mapping[str, Any]) -> "AbstractContextManager[Proxy]":
    from criproxy.core.errors import UserError
    from criproxy.testing.proxy import Proxy

    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise UserError(f"criproxy_options has no {', '.join(unknown)}; use {', '.join(_OPTIONS)}")
    if "admin_socket" not in options:
        return Proxy.start(**options)
    if others := sorted(options.keys() - {"admin_socket"}):
        raise UserError(f"a daemon that is attached to is set up already; leave out {', '.join(others)}")
    return Proxy.attach(options["admin_socket"])


class _Watcher:
    """Hooks that exist only while a test has the fixture."""

    def __init__(self, proxy: "Proxy", started: bool) -> None:
        self._proxy = proxy
        self._started = started

    @pytest.hookimpl(hookwrapper=True)  # the older style, which pytest 7 knows too
    def pytest_runtest_makereport(self, call: "pytest.CallInfo[None]") -> Generator[None, Any, None]:
        if call.when == "call" and call.excinfo is None:
            call.excinfo = pytest.CallInfo.from_call(self._proxy.verify, "call").excinfo
        report = (yield).get_result()
        if report.failed and self._started and call.when == "call":
            log = self._proxy.daemon.log_path.read_text(errors="replace")
            report.sections.append(("criproxy's log", log[-_LOG_TAIL_CHARACTERS:]))
