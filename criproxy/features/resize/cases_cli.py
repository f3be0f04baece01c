"""`criproxy policy test`."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from criproxy import features
from criproxy.admin.output import output_option, print_data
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


@dataclass(frozen=True)
class Run:
    file: Path
    line: int
    case: Case
    results: list[Result]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)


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
@output_option
def test(paths: tuple[Path, ...], policies: Path | None, verbose: bool, output: str) -> None:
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
    runs = [run for suite in suites for run in asyncio.run(_run(suite))]
    total, failed = len(runs), sum(not run.passed for run in runs)
    if output == "table":
        for run in runs:
            _show(run, verbose)
        cases = f"{total} {'case' if total == 1 else 'cases'}"
        click.echo(f"FAILED: {failed} of {cases}" if failed else f"OK: {cases} passed")
    else:
        print_data(
            {"passed": total - failed, "failed": failed, "cases": [_data(run) for run in runs]}, output
        )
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


async def _run(suite: Suite) -> list[Run]:
    if not suite.policies.of(ResizePolicy):
        raise UserError(f"{suite.file} has no ResizePolicy to test; put one beside it, or use --policies")
    plugins, runs = Plugins(_raise), []
    judge = Judge(plugins, _raise)
    judge.configure(suite.policies.of(ResizePolicy))
    try:
        for line, case in suite.cases:
            await plugins.started()
            runs.append(Run(suite.file, line, case, await run_case(judge, case)))
    finally:
        await plugins.close()
    return runs


def _show(run: Run, verbose: bool) -> None:
    title = safe(f"{run.file}:{run.line}: {run.case.name}")
    # What follows the first difference starts from another size than its author meant.
    for number, result in enumerate(run.results, 1):
        if not result.passed:
            which = f" (resize {number} of {len(run.results)})" if run.case.resizes else ""
            click.echo(f"{click.style('FAIL', fg='red')} {title}{which}\n{_difference(result)}")
            return
    if verbose:
        click.echo(f"ok   {title}")


def _difference(result: Result) -> str:
    wanted = result.resize
    expected = wanted.expect + (f" by {wanted.policy}" if wanted.policy else "")
    expected += f', saying "{wanted.message}"' if wanted.message else ""
    got = f"{result.verdict}: {result.message}" if result.message else result.verdict
    if not result.judged:
        got += ", because no policy matches" if result.changes else ", because nothing changes"
    lines = {"resize": "; then ".join(result.changes) or "none", "expected": expected, "got": got}
    return "\n".join(f"     {label + ':':<10}{safe(text)}" for label, text in lines.items())


def _data(run: Run) -> dict[str, object]:
    resizes = [
        {
            "passed": each.passed,
            "changes": each.changes,
            "expected": {
                "verdict": each.resize.expect,
                "policy": each.resize.policy,
                "message": each.resize.message,
            },
            "got": {
                "verdict": str(each.verdict),
                "policy": each.policy or None,
                "message": each.message or None,
            },
        }
        for each in run.results
    ]
    return {
        "file": str(run.file),
        "line": run.line,
        "name": run.case.name,
        "passed": run.passed,
        "resizes": resizes,
    }
