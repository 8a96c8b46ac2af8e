"""Runs one config of an outside program on a rank's arena, through files in a private folder."""

import contextlib
import json
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from warptune.tasks.core.errors import SetupError, SpecError
from warptune.tasks.core.host import scratch_folder
from warptune.tasks.core.platform import visibility
from warptune.tasks.core.records import Section, Status
from warptune.tasks.core.values import Values
from warptune.tasks.programs import mpi
from warptune.tasks.programs.archives import unpack
from warptune.tasks.programs.processes import Finished, read_exit, run_tree, start_error, supervisor_command
from warptune.tasks.programs.sections import MAX_BYTES, parse_sections
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.runner.messages import DeviceSlot, Outcome, RunnerSettings
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.tolerance import as_bytes

MANIFEST = "arguments.json"
_SHARED = "WARPTUNE_SHARED_DIR"
_OUTPUT_SHOWN = 2000  # characters, from its end


class ProgramError(Exception):
    """An outside program's run failed, with this status."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ProgramSampler:
    """Runs and times one outside program. Runs are dear, so every one is checked, and every checked one is a sample."""

    def __init__(
        self,
        solver: Command,
        config: Values,
        archive: Path,
        gang: Sequence[DeviceSlot],
        arena: Arena,
        settings: RunnerSettings,
    ) -> None:
        """Its folders are made beside `archive`. With no `gang`, it runs where this process does."""
        self._archive, self.arena, self._timeout_s = archive, arena, settings.timeout_s
        self._solver, self._config, self._arguments = solver, config, arena.prepare(solver, config)
        self._places = (list(gang) or [DeviceSlot(socket.gethostname())])[: solver.width(arena.g, config)]
        self._hosts = [place.host for place in self._places]
        try:
            self._words = solver.run_words(arena.g, config)
            self._launcher = solver.launcher_words(list(self._hosts)) if solver.launcher else ()
            if solver.ranks is not None and not self._launcher:
                self._launcher = tuple(mpi.default_launcher(self._hosts))
        except SpecError as error:
            raise LaunchError(str(error)) from None
        except SetupError as error:  # no config's fault, so it ends the geometry and leaves no row
            raise SpecError(f"on {self._hosts[0]}, {error}") from None
        self._runs: list[tuple[float, tuple[Section, ...]]] = []
        self.samples: list[float] = []

    def run_once(self) -> None:
        """Leaves in the arena what the program left in its files."""
        with self._private_folder() as control:
            folder = control / "work"
            self._lay_out(folder, control)
            settings = mpi.default_settings(self._hosts) if self._launcher else {}
            settings = {name: value for name, value in settings.items() if name not in os.environ}
            words = [*self._launcher, *supervisor_command("rank", control), *self._words]
            finished = run_tree(words, folder, control, settings, self._timeout_s, lambda: self._is_done(control))
            if not self._is_done(control):
                self._require_success(finished, control)
            self._read_arguments(folder)
            self._runs.append(self._timed(control))

    def use(self, arena: Arena) -> None:
        """Turns to another dataset of the geometry."""
        arena.activate()
        self.arena, self._arguments = arena, arena.prepare(self._solver, self._config)

    def take_checked(self, when: str) -> None:
        self.take(1)

    def race(self, leader_us: float | None) -> None:
        """The checked run, and one more unless that was clearly slower than the leader."""
        self.take(1)
        if leader_us is None or self.samples[0] <= self.arena.backend.race_margin * leader_us:
            self.take(1)

    def take(self, count: int) -> None:
        for _ in range(count):
            if len(self._runs) == len(self.samples):
                self.arena.reset()
                self.run_once()
                if fault := self.arena.find_fault():
                    raise ProgramError(Status.WRONG_RESULT, f"when it was run again, {fault}")
            self.samples.append(self._runs[len(self.samples)][0])

    def outcome(self, job: int) -> Outcome:
        time_us, sections = min(self._runs, key=lambda run: run[0])
        calls, total_s = len(self.samples), sum(self.samples) / 1e6
        return Outcome(job, Status.OK, time_us, tuple(self.samples), calls=calls, kernel_s=total_s, sections=sections)

    @contextlib.contextmanager
    def _private_folder(self) -> Iterator[Path]:
        shared = os.environ.get(_SHARED)
        if len(set(self._hosts)) == 1:
            with tempfile.TemporaryDirectory(dir=self._archive.parent, ignore_cleanup_errors=True) as name:
                yield Path(name)
        elif shared and os.path.isabs(shared) and os.path.isdir(shared):
            with scratch_folder(shared) as folder:
                yield folder
        else:
            raise SpecError(
                f"a trial spans {', '.join(dict.fromkeys(self._hosts))}, and needs a folder that they share. "
                f"Set {_SHARED} to its absolute path, which must exist on each."
            )

    def _placement_line(self, place: DeviceSlot) -> str:
        """What the supervisor reads of one rank: its environment variables, and its CPUs."""
        variables = visibility(self.arena.backend.device.kind, place.gpu) if place.gpu or place.cpus else {}
        return f"{' '.join(map('='.join, variables.items()))}|{' '.join(map(str, place.cpus))}\n"

    def _lay_out(self, folder: Path, control: Path) -> None:
        try:
            folder.mkdir()
            unpack(self._archive, folder)
            self._write_arguments(folder)
            (control / "placements").write_text("".join(map(self._placement_line, self._places)))
        except OSError as error:  # no config's fault
            variable = "TMPDIR" if len(set(self._hosts)) == 1 else _SHARED
            raise SetupError(
                f"cannot write the program's files to {control.parent}: {error.strerror or error}. "
                f"Free some space, or point {variable} at another disk."
            ) from None

    def _write_arguments(self, folder: Path) -> None:
        manifest = {}
        for name, value in self._arguments.items():
            array = np.asarray(value) if isinstance(value, np.generic) else self.arena.download(self._source_of(name))
            (folder / f"{name}.bin").write_bytes(as_bytes(array).data)
            order = "C" if array.flags.c_contiguous else "F"
            manifest[name] = {"dtype": array.dtype.name, "shape": array.shape, "order": order}
        (folder / MANIFEST).write_text(json.dumps(manifest))

    def _source_of(self, name: str) -> str:
        """The argument's name in the arena, which `prepare` may have passed under a second one."""
        return next((own for own, array in self.arena.arguments.items() if array is self._arguments[name]), name)

    def _read_arguments(self, folder: Path) -> None:
        for name, value in self._arguments.items():
            if isinstance(value, np.generic):
                continue
            path = folder / f"{name}.bin"
            if not path.is_file():
                raise ProgramError(Status.WRONG_RESULT, f"{path.name} is missing: the program must leave it in place")
            if (size := path.stat().st_size) != value.nbytes:
                raise ProgramError(
                    Status.WRONG_RESULT,
                    f"{path.name} has the wrong size: {size:,} bytes, not the {value.nbytes:,} of {value.size:,} "
                    f"{value.dtype} values with no header",
                )
            if self._source_of(name) == name:
                self.arena.overwrite(name, np.fromfile(path, np.uint8))

    def _is_done(self, control: Path) -> bool:
        """Whether the run has succeeded, under a launcher that is not worth waiting for."""
        exits = (read_exit(control, rank) for rank in range(len(self._places)))
        return mpi.lingers(self._launcher) and all(exit and not exit.code for exit in exits)

    def _require_success(self, finished: Finished, control: Path) -> None:
        exits = [read_exit(control, rank) for rank in range(len(self._places))]
        failed = [rank for rank, exit in enumerate(exits) if exit and exit.code]
        unfinished = [str(rank) for rank, exit in enumerate(exits) if exit is None]
        status, output = Status.CRASHED, finished.output[-_OUTPUT_SHOWN:]
        if cause := start_error(control):
            status, output = Status.LAUNCH_ERROR, ""
        elif failed:  # the first to fail usually brings down the others
            first = min(failed, key=lambda rank: (control / f"{rank}.exit").stat().st_mtime_ns)
            cause = f"{f'rank {first}' if self._launcher else 'the program'} {exits[first]}"
            output = _log(control, first)
        elif finished.timed_out:
            status, cause = Status.TIMEOUT, f"stopped after {self._timeout_s:.3g} s: the --timeout"
            cause += f"; ranks still running: {', '.join(unfinished) or 'none'}" if self._launcher else ""
            output = _log(control, int(unfinished[0]) if unfinished else 0) or output
        elif unfinished or not finished.exit or finished.exit.code:
            cause = f"{self._launcher[0] if self._launcher else 'the program'} {finished.exit or 'was killed'}"
            cause += f", and rank {unfinished[0]} did not finish" if unfinished and self._launcher else ""
            output = "\n".join([output, *filter(None, (_log(control, int(rank)) for rank in unfinished))][:2]).strip()
        if cause:
            raise ProgramError(status, f"{cause}\n{output}".strip())

    def _timed(self, control: Path) -> tuple[float, tuple[Section, ...]]:
        """The slowest rank's microseconds, and every rank's sections."""
        ranks = [_reported(control / f"{rank}.jsonl", rank, host) for rank, host in enumerate(self._hosts)]
        if not any(ranks):
            exits = [read_exit(control, rank) for rank in range(len(ranks))]
            ranks = [
                [Section(rank=rank, host=self._hosts[rank], name="process", seconds=exit.seconds)]
                for rank, exit in enumerate(exits)
                if exit
            ]
        if not all(ranks):
            raise LaunchError(f"rank {ranks.index([])} reported no section, though others did: all must, or none")
        seconds = max(sum(section.seconds for section in sections) for sections in ranks)
        if seconds < 1e-12:
            raise LaunchError("the sections add up to no time: report seconds with more digits")
        return 1e6 * seconds, tuple(section for sections in ranks for section in sections)


def _log(control: Path, rank: int) -> str:
    path = control / f"{rank}.log"
    return path.read_text("utf-8", errors="replace").strip() if path.exists() else ""


def _reported(path: Path, rank: int, host: str) -> list[Section]:
    if not path.is_file():
        return []
    try:
        with path.open("rb") as file:
            return parse_sections(file.read(MAX_BYTES + 1), rank, host)
    except ValueError as error:
        raise LaunchError(f"the sections of rank {rank}: {error}") from None
