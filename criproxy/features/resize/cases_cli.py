"""`criproxy policy test`."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from criproxy import features
from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.features.resize.cases import Case, Result, read_cases, run_case
from criproxy.features.resize.judge import Judge
from criproxy.features.resize.plugins.pool import Plugins
from criproxy.features.resize.policy import ResizePolicy
from criproxy.policy.files import is_cases_file, is_policy_file, list_files, read_sources
from criproxy.policy.load import PolicySet


@dataclass(frozen=True)
class Suite:
    file: Path
    policies: PolicySet
    cases: list[tuple[int, Case]]


@click.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option(
    "--policies",
    type=click.Path(exists=True, path_type=Path),
    help="Run every case against this file or folder instead.",
)
@click.option("-v", "--verbose", is_flag=True, help="List the cases that pass too.")
def test(paths: tuple[Path, ...], policies: Path | None, verbose: bool) -> None:
    """Run resize policies against test cases, and exit with 1 if any differs.

    A PATH is a cases file, a policy file, or a folder, which is searched with its subfolders. The cases in
    NAME.cases.yaml run against NAME.yaml beside them or, if there is none, against the whole folder.
    """
    suites = []
    for file in dict.fromkeys(file for path in paths for file in _cases_files(path)):
        (source,) = read_sources(file)
        suites.append(
            Suite(file, features.loader().load(policies or _policies_for(file)), read_cases(source))
        )
    total = sum(len(suite.cases) for suite in suites)
    failed = sum(asyncio.run(_run(suite, verbose)) for suite in suites)
    cases = f"{total} {'case' if total == 1 else 'cases'}"
    click.echo(f"FAILED: {failed} of {cases}" if failed else f"OK: {cases} passed")
    if failed:
        raise SystemExit(1)


def _cases_files(path: Path) -> list[Path]:
    if path.is_dir():
        found, wanted = list(_walk(path)), "NAME.cases.yaml"
    elif is_cases_file(path.name):
        return [path]
    else:
        found = [file for file in list_files(path.parent, is_cases_file) if _stem(file) == path.stem]
        wanted = f"{path.stem}.cases.yaml"
    if not found:
        raise UserError(f"no test cases were found for {path}; write them in a file named {wanted}")
    return found


def _walk(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if is_cases_file(name))


def _stem(cases_file: Path) -> str:
    return Path(cases_file.stem).stem


def _policies_for(cases_file: Path) -> Path:
    beside = list_files(cases_file.parent, is_policy_file)
    return next((file for file in beside if file.stem == _stem(cases_file)), cases_file.parent)


def _raise(error: BaseException) -> None:
    raise error


async def _run(suite: Suite, verbose: bool) -> int:
    """Returns how many cases failed."""
    if not suite.policies.of(ResizePolicy):
        raise UserError(f"{suite.file} has no ResizePolicy to test; put one beside it, or use --policies")
    plugins, failed = Plugins(_raise), 0
    judge = Judge(plugins, _raise)
    judge.configure(suite.policies.of(ResizePolicy))
    try:
        for line, case in suite.cases:
            await plugins.started()
            result = await run_case(judge, case)
            title = safe(f"{suite.file}:{line}: {case.name}")
            if not result.meets(case):
                failed += 1
                click.echo(f"{click.style('FAIL', fg='red')} {title}\n{_difference(case, result)}")
            elif verbose:
                click.echo(f"ok   {title}")
    finally:
        await plugins.close()
    return failed


def _difference(case: Case, result: Result) -> str:
    expected = case.expect + (f" by {case.policy}" if case.policy else "")
    expected += f', saying "{case.message}"' if case.message else ""
    got = f"{result.verdict}: {result.message}" if result.message else result.verdict
    changes = "; then ".join(resize.change for resize in case.calls())
    if not result.judged:
        got += ", because no policy matches" if changes else ", because nothing changes"
    lines = {"resize": changes or "none", "expected": expected, "got": got}
    return "\n".join(f"     {label + ':':<10}{safe(text)}" for label, text in lines.items())
