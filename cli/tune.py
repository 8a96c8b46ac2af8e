"""Runs `tune` and reports on it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from warptune.cli import rates, summary
from warptune.cli.observers import observe
from warptune.cli.output import Exit, Output, PipeClosed, warn
from warptune.cli.text import count, shell_command
from warptune.orchestrator.results import TuneResult
from warptune.tasks.records import RunState


def run(spec: str, *, as_json: bool, profile: bool, **options: Any) -> Exit:
    """`options` are those of `wt.tune`."""
    output = Output()
    from warptune.tuning import tune

    with observe() as observer:
        result = tune(spec, **options, observer=observer, raise_on_interrupt=False)
    return report(result, output, as_json=as_json, profile=profile, dry_run=options["dry_run"])


def report(result: TuneResult, output: Output, *, as_json: bool, profile: bool, dry_run: bool) -> Exit:
    with suppress(PipeClosed):  # the status must still tell how the run went
        if as_json:
            output.document(result.to_json() | rates.to_json(rates.of_winners(result.winners), with_old=False))
        elif dry_run:
            output.lines(summary.plan(result, output.width))
        else:
            output.lines(summary.summary(result, output.width, profile=profile, whole=not output.is_terminal))
            output.lines(_next_steps(result))
    if faults := [geometry.reason for geometry in result.unsolved if geometry.bad_spec]:
        warn(f"error: {faults[0]}")
    if result.state in (RunState.INTERRUPTED, RunState.PARTIAL):
        warn(_how_to_resume(result))
    elif result.unsolved:
        warn(f"No working config for {count(len(result.unsolved), 'geometry', 'geometries')}.")
    return exit_status(result)


def exit_status(result: TuneResult) -> Exit:
    if result.state == RunState.INTERRUPTED:
        return Exit.INTERRUPTED
    if any(geometry.bad_spec for geometry in result.unsolved):
        return Exit.BAD_INPUT
    return Exit.UNSOLVED if result.unsolved else Exit.DONE


def _next_steps(result: TuneResult) -> Iterator[str]:
    db = as_argument(result.db)
    if result.snapshot:
        yield f"Snapshot: {result.db}@{result.snapshot}"
    if result.unsolved or (result.failures and result.snapshot):
        yield f"Details:  {shell_command([*program(), 'show', db, '--trials'])}"
    if len(result.winners) > summary.MOST_WINNERS:
        yield f"All:      {shell_command([*program(), 'show', db])}"
    if result.winners and result.state != RunState.INTERRUPTED:
        yield f"Next:     {shell_command([*program(), 'publish', db, '-o', 'tuned.json'])}"


def _how_to_resume(result: TuneResult) -> str:
    # An interrupted --retune goes on where it stopped. After one that --time ended, it would start afresh.
    words = [word for word in sys.argv[1:] if word != "--retune" or result.state == RunState.INTERRUPTED]
    command = shell_command([*program(), *words])
    binaries = f" and {count(result.compiled, 'binary', 'binaries')} in the cache" if result.compiled else ""
    return f"Saved {count(result.measured, 'new trial')} in {result.db}{binaries}. To resume, run:\n  {command}"


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def program() -> list[str]:
    """How to start warptune from the user's shell, whose PATH is not ours under `uv run`."""
    script = sys.argv[0]
    if script.endswith("__main__.py"):
        return [sys.executable, "-m", "warptune.cli"]
    if shutil.which("warptune") == script and "UV_RUN_RECURSION_DEPTH" not in os.environ:
        return ["warptune"]
    inside = os.path.join(os.getcwd(), "")
    return [script.removeprefix(inside) if os.sep in script.removeprefix(inside) else script]
