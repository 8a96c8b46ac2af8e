"""Checks this machine, its perf-db and Ray, and with an address every node of a cluster."""

import os
import platform
import shutil
import socket
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from warptune.orchestrator.cluster.session.connect import Session, cluster_address
from warptune.storage.db.locations import ObjectPath, locate, replace_file
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import SetupError, StorageError
from warptune.tasks.core.platform import visibility
from warptune.tasks.core.text import is_address
from warptune.tasks.core.versions import RAY
from warptune.tasks.doctor import Finding, State, check_machine, examine, require_writable, with_remark

_LEAST_FREE_BYTES = 50_000_000  # about two million trials
_MUST_AGREE = ("warptune", "C compiler", "NVRTC", "hiprtc", "Triton")


@dataclass(frozen=True, slots=True)
class Machine:
    """One machine's health checks."""

    host: str
    node: str | None  # Ray's id for it; None for the machine that `doctor` runs on
    findings: list[Finding]


def diagnose(db: str, address: str | None) -> list[Machine]:
    address = cluster_address(address)
    here = Machine(socket.gethostname(), None, [_versions(), *check_machine(), examine("perf-db", partial(_db, db))])
    nodes: list[Machine] = []

    def try_ray() -> str:
        session.started.result()
        from warptune.orchestrator.cluster.pending_calls import broadcast  # only now may Ray be imported

        visits = broadcast(
            partial(_check_node, db if is_address(db) else str(Path(db).absolute())) if address else list
        )
        if address is None:
            if visits[0].failure:
                raise SetupError(f"Ray starts, but runs no worker: {visits[0].failure}")
            return with_remark(f"ray {version('ray')} starts, on loopback", RAY)
        for visit in visits:
            findings = [Finding("Ray", State.FAULT, visit.failure)] if visit.failure else visit.answer
            nodes.append(Machine(visit.host, visit.node, [_compared(finding, here) for finding in findings]))
        return with_remark(f"ray {version('ray')}, joined {address}", RAY)

    session = Session(address, 1)
    try:
        here.findings.append(examine("Ray", try_ray))
    finally:
        session.close()
    return [here, *nodes]


def _versions() -> Finding:
    return Finding(
        "warptune", State.OK, f"{version('warptune')} on Python {'.'.join(platform.python_version_tuple()[:2])}"
    )


def _db(path: str) -> str:
    folder = locate(path)
    db = PerfDb.open(path) if PerfDb.exists(path) else None
    room = _room(folder, path)
    if db is not None:
        db.runs(), db.final_summaries()
        if db.damage:
            raise StorageError(f"{db.damage[0]}\n`warptune db verify` lists all that is damaged.")
    return f"{path} {'can be made' if db is None else 'opens and can be written'}{room}"


def _room(folder: Path | ObjectPath, path: str) -> str:
    """Checks that a perf-db can be written, and says how much room it has."""
    if isinstance(folder, ObjectPath):
        probe = folder / f".{os.urandom(8).hex()}.tmp"
        replace_file(probe, b"probe")
        probe.unlink()
        return ""
    try:
        free_bytes = shutil.disk_usage(require_writable(folder)).free
    except OSError as error:
        raise StorageError(
            f"cannot write at {path}: {reason(error)}. Give --db a folder that you can write to."
        ) from None
    if free_bytes < _LEAST_FREE_BYTES:
        raise StorageError(f"the disk of {path} has {free_bytes / 1e6:.0f} MB free. Free some, or give another --db.")
    return f"; {free_bytes / 1e9:.3g} GB free"


def _check_node(db: str) -> list[Finding]:
    """Checks one node. Only the driver writes the perf-db, so a node need not see it."""
    _reveal_gpus()
    if is_address(db):
        shared = Finding("perf-db", State.OK, "on object storage, which only the driver needs to reach")
    elif PerfDb.exists(db):
        shared = Finding("perf-db", State.OK, f"{db} is here too")
    else:
        shared = Finding("perf-db", State.ABSENT, f"{db} is not here. Tuning needs no shared folder; `watch` does.")
    return [_versions(), *check_machine(), shared]


def _reveal_gpus() -> None:
    """Takes the node's visible GPUs from the raylet: an older Ray hides them from an actor that reserves none."""
    for variable in visibility():
        os.environ.pop(variable, None)
        if (visible := psutil.Process(os.getppid()).environ().get(variable)) is not None:
            os.environ[variable] = visible


def _compared(finding: Finding, driver: Machine) -> Finding:
    """Makes a node's finding a fault if it differs from the driver's, whose compilers name the builds."""
    ours = next((one for one in driver.findings if one.check == finding.check and one.state == State.OK), None)
    if finding.check not in _MUST_AGREE or finding.state != State.OK or ours is None or ours == finding:
        return finding
    detail = f"{finding.detail}, but this machine has {ours.detail}. Install the same on both."
    return Finding(finding.check, State.FAULT, detail)
