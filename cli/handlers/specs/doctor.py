"""Runs `doctor`."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from warptune.cli.terminal.layout import styled, wrap
from warptune.cli.terminal.output import Exit, Output
from warptune.orchestrator.doctor import Machine, diagnose
from warptune.tasks.core.errors import VersionWarning
from warptune.tasks.core.formatting import count
from warptune.tasks.doctor import Finding, State

_STYLES = {State.OK: "none", State.ABSENT: "dim", State.FAULT: "red"}
_MOST_NAMED = 8


def run(db: str, address: str | None, *, as_json: bool) -> Exit:
    output = Output()
    with warnings.catch_warnings(action="ignore", category=VersionWarning):  # the findings say it
        machines = diagnose(db, address)
    faults = sum(finding.state == State.FAULT for machine in machines for finding in machine.findings)
    if as_json:
        output.array(map(asdict, machines))
    else:
        output.lines(_lines(machines, output.width))
        output.lines([styled(f"{count(faults, 'fault')}." if faults else "Ready to tune.", "bold")])
    return Exit.BAD_INPUT if faults else Exit.DONE


def _lines(machines: Sequence[Machine], width: int) -> Iterator[str]:
    """Yields each machine's findings. Nodes that are alike are shown once."""
    alike: dict[tuple[Finding, ...], list[str]] = {}
    for machine in machines:
        name = f"node {machine.host} ({machine.node[:8]})" if machine.node else f"this machine ({machine.host})"
        alike.setdefault(tuple(machine.findings), []).append(name)
    for findings, names in alike.items():
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        yield from (styled(line, "bold") for line in wrap(", ".join(names[:_MOST_NAMED]) + more, width))
        for finding in findings:
            label = f"{finding.state:6}  {finding.check:16}  "
            pieces = [piece for line in finding.detail.splitlines() for piece in wrap(line, width - len(label))]
            for piece in pieces:
                yield styled(label + piece.strip(), _STYLES[finding.state])
                label = " " * len(label)
        yield ""
