"""Kills, crowds and damages a perf-db, and checks that no acknowledged row is lost and no answer changes unannounced.

    python benchmarks/durability.py [--kills 200] [--writers 8] [--faults 1000] [--seed 0] [--at s3://BUCKET/PREFIX]

It stops with status 1 at the first loss. A kill counts only if the process was still at work.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq

from warptune.storage.db import compaction
from warptune.storage.db import writer as writing
from warptune.storage.db.compaction import compact
from warptune.storage.db.locations import is_folder, locate, names_in
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.verify import verify
from warptune.storage.merge import merge
from warptune.storage.pruning import prune
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.selection import select
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, RankSummary, Run, Section, Trial
from warptune.tasks.core.values import as_key

# Joins that would take hours to come due happen all the time.
compaction.FAN_IN, writing.FLUSH_EVERY_S = 4, 0.01

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([f"warptune.storage.{name}" for name in ("merge", "db.writer")] + ["pyarrow.compute"])
TABLES = ("finals", "ranks", "runs", "sections", "snapshots", "trials")
PLACE = {"operation": "scale", "device": "GPU (sm_90, 132 SMs)"}
OPERATION = OperationRecord(
    name="scale",
    device=PLACE["device"],
    fields={"n": Field(int)},
    solvers=("tiled",),
    builds={"tiled": "b"},
    default_solver="tiled",
    default_config={"tile": 0},
)


def require(condition, message):
    if not condition:
        raise SystemExit(f"FAILED: {message}")


def copy_tree(source, target):
    """Copies a folder or a prefix file by file, so that nothing of what is tested takes part."""
    target.mkdir(parents=True)
    for name in names_in(source):
        if "." not in name and is_folder(source / name):
            copy_tree(source / name, target / name)
        else:
            (target / name).write_bytes((source / name).read_bytes())
    return target


def batch(seed, step):
    """Three trials, of which the last is wrong, and their final."""
    rng = random.Random(f"{seed} {step}")
    place, timed = PLACE | {"geometry": as_key({"n": rng.randrange(12)})}, []
    for tile in rng.sample(range(9), 3):
        timed.append({"solver": "tiled", "build": "b", "config": as_key({"tile": tile}), "time_us": 1 + rng.random()})
    statuses = ("ok", "ok", "wrong_result")
    trials = [Trial(**place, **one, status=status) for one, status in zip(timed, statuses, strict=True)]
    return [*trials, Final(**place, contestants=tuple(Contestant(**one) for one in timed[:2]), winner=0)]


def append(path, seed, steps, acknowledge=lambda rows: None):
    writer = writing.RunWriter(PerfDb.create(path))
    writer.add(Run(state="started", operations=(OPERATION,)))
    for step in range(steps):
        rows = [
            replace(row, run=writer.run_id, seq=int(writer.add(row).rpartition(":")[2])) for row in batch(seed, step)
        ]
        writer.flush()
        acknowledge(rows)
    writer.add(RankSummary(rank=0, host="h", device=PLACE["device"]))
    writer.add(Section(rank=0, name="timing", seconds=1.0))
    writer.add(Run(state="finished"))
    writer.close()


def rows_of(db):
    rows = [*db.finals(), *db.trials(), *db.ranks(), *db.sections(), *db.runs()]
    by_id = {(row.run, row.seq): row for row in rows}
    require(len(by_id) == len(rows), f"{db.path} gave a row twice")
    return by_id


def answers(name):
    db = PerfDb.open(name)
    found = rows_of(db), select(db)
    require(not db.damage, db.damage)
    return found


def check_whole(path, expected):
    """Gives the rows, which must include `expected`."""
    rows = answers(path)[0]
    lost = [row for row in expected if rows.get((row.run, row.seq)) != row]
    require(not lost, f"{len(lost)} rows were lost or changed, such as {lost[:1]}")
    finals = [row for row in rows.values() if isinstance(row, Final)]
    require(all((row.run, row.seq - n) in rows for row in finals for n in (1, 2, 3)), "a final lacks its trials")
    return rows


def do_append(folder, pipe):
    append(folder / "db", "victim", 6, pipe.send)


def do_merge(folder, pipe):
    merge([folder / "other", folder / "longer"], folder / "db")


def do_compact(folder, pipe):
    compact(PerfDb.open(folder / "db"))


def do_prune(folder, pipe):
    prune(PerfDb.open(folder / "nightly"), keep=1)


def do_publish(folder, pipe):
    releases = [prepare(PerfDb.open(folder / name), str(folder / "tuned.json")) for name in ("other", "db")]
    for release in releases * 20:  # or nearly every kill would come before the write
        release.write()


def work(action, folder, pipe):
    pipe.send([])
    action(folder, pipe)
    pipe.send([])


def attempt(action, folder, delay_s):
    """Kills it after `delay_s`, if given. Gives whether that cut it short, its time and what it acknowledged."""
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=work, args=(action, folder, theirs))
    process.start()
    theirs.close()
    ours.recv()
    started = time.perf_counter()
    if delay_s is not None:
        time.sleep(delay_s)
        process.kill()
    messages = []
    with ours, contextlib.suppress(EOFError, OSError):
        while [] not in messages:
            messages.append(ours.recv())
    took_s = time.perf_counter() - started
    process.join()
    require(process.exitcode in (0, -signal.SIGKILL), f"{action.__name__} ended with status {process.exitcode}")
    return [] not in messages, took_s, [row for rows in messages for row in rows]


def make_base(folder):
    """A db with several files in each table, one that shares its rows and has more, and one that shares none."""
    for seed in range(3):
        append(folder / "db", seed, 3)
    PerfDb.open(folder / "db").tag("before")
    append(copy_tree(folder / "db", folder / "longer"), 3, 3)
    for seed in (4, 5):
        append(folder / "other", seed, 3)
    prepare(PerfDb.open(folder / "db"), str(folder / "tuned.json")).write()


def make_nightly(path):
    """A db in which each final supersedes the night before's, with a tag that holds some of the old ones."""
    older = ()
    for night in range(4):
        writer = writing.RunWriter(PerfDb.create(path))
        writer.add(Run(state="started", operations=(OPERATION,)))
        older = (writer.add(replace(batch(night, 0)[-1], geometry=as_key({"n": 1}), supersedes=older)),)
        writer.add(Run(state="finished"))
        writer.close()
        if night == 1:
            PerfDb.open(path).tag("before")


def kill_until_it_lands(action, base, folders, takes_s, rng):
    """Yields a copy of `base` after each attempt, with the rows that were acknowledged."""
    killed = False
    while not killed:
        folder = copy_tree(base, next(folders))
        delay_s = rng.uniform(0, takes_s[action]) if action in takes_s else None
        killed, took_s, rows = attempt(action, folder, delay_s)
        if not killed:
            takes_s[action] = took_s
        yield folder, rows


def prune_kills(root, wanted, rng):
    base, folders, takes_s = root / "unpruned", (root / f"pruned-{number}" for number in itertools.count()), {}
    make_nightly(base / "nightly")
    selected, tagged = select(PerfDb.open(base / "nightly")), answers(f"{base}/nightly@before")
    for _ in range(wanted):
        for folder, _ in kill_until_it_lands(do_prune, base, folders, takes_s, rng):
            for is_finished in (False, True):
                rows, entries = answers(folder / "nightly")
                require(entries == selected, "a prune changed what is selected")
                require(answers(f"{folder}/nightly@before") == tagged, "a prune changed a tag")
                require(not verify(PerfDb.open(folder / "nightly")).problems, "verify fails after a prune")
                if not is_finished:
                    do_prune(folder, None)
            require(sum(isinstance(row, Final) for row in rows.values()) == 1, "pruning again did not finish it")
    return f"{wanted} kills of a prune: the selection and the tag are unchanged"


def kills(root, wanted, rng):
    base, folders = root / "base", (root / f"work-{number}" for number in itertools.count())
    before = answers(base / "db")
    files = {prepare(PerfDb.open(base / name), str(base / "tuned.json")).data for name in ("db", "other")}
    do_merge(copy_tree(base, root / "merged"), None)
    merged = answers(root / "merged/db")
    landed, takes_s, acknowledged = Counter(), {}, 0
    for action in itertools.islice(itertools.cycle((do_append, do_merge, do_compact, do_publish)), wanted):
        for folder, rows in kill_until_it_lands(action, base, folders, takes_s, rng):
            acknowledged += len(rows)
            found = check_whole(folder / "db", [*before[0].values(), *rows])
            require(not verify(PerfDb.open(folder / "db")).problems, f"verify fails after {action.__name__}")
            require(answers(f"{folder}/db@before") == before, "a snapshot changed")
            require((folder / "tuned.json").read_bytes() in files, "the published file is neither the old nor the new")
            if action is do_merge:
                require(all(merged[0].get(key) == row for key, row in found.items()), "a merge made up a row")
                do_merge(folder, None)
                require(answers(folder / "db") == merged, "merging again did not finish the merge")
            elif action is do_compact:
                require(answers(folder / "db") == before, "a killed compaction changed an answer")
                do_compact(folder, None)
                require(answers(folder / "db") == before, "compacting again changed an answer")
        landed[action.__name__.removeprefix("do_")] += 1
    return f"{landed.total()} kills {dict(landed)}: none of {acknowledged:,} acknowledged rows lost"


def write_runs(path, seed, runs, queue):
    for run in range(runs):
        append(path, f"{seed} {run}", 5, queue.put)


def keep_compacting(path, stop):
    while not stop.wait(0.02):
        db = PerfDb.open(path)
        compact(db)
        require(not db.damage, db.damage)


def crowd(root, writers, runs):
    """Writers, two compactions that never rest, and a reader."""
    path, queue, stop = PerfDb.create(root / "crowded").path, PROCESSES.Queue(), PROCESSES.Event()
    busy = [PROCESSES.Process(target=write_runs, args=(path, seed, runs, queue)) for seed in range(writers)]
    compactors = [PROCESSES.Process(target=keep_compacting, args=(path, stop)) for _ in range(2)]
    acknowledged, reads = [], 0
    for process in (*busy, *compactors):
        process.daemon = True
        process.start()
    while any(process.is_alive() for process in busy) or not queue.empty():
        while not queue.empty():
            acknowledged += queue.get()
        check_whole(path, acknowledged)
        reads += 1
    stop.set()
    for process in (*busy, *compactors):
        process.join()
        require(process.exitcode == 0, f"a writer or compaction ended with status {process.exitcode}")
    require(len(acknowledged) == writers * runs * 5 * 4, "a writer did not finish")
    check_whole(path, acknowledged)
    require(not verify(PerfDb.open(path)).problems, "verify fails after the writers")
    return f"{writers} writers beside 2 compactions and {reads} reads: none of {len(acknowledged):,} rows lost"


def faults(root, wanted, rng):
    path = copy_tree(root / "base/db", root / "damaged")
    compact(PerfDb.open(path))
    append(path, 9, 3)
    readers = dict.fromkeys((str(path), f"{path}@before"), (rows_of, select))
    truth = {(name, read): read(PerfDb.open(name)) for name, reads in readers.items() for read in reads}
    files, outcomes = [path / table / name for table in TABLES for name in sorted(names_in(path / table))], Counter()
    for number in range(wanted):
        file = rng.choice(files)
        data = file.read_bytes()
        table = pq.ParquetFile(io.BytesIO(data)).read()
        held = {(row["run"], row.get("seq")) for row in table.to_pylist()}
        at = rng.randrange(len(data))
        file.write_bytes(
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :] if number % 2 else data[:at]
        )
        fault = f"{'flip' if number % 2 else 'cut'} at byte {at} of {file.name}"
        require(any(str(file) in problem for problem in verify(PerfDb.open(path)).problems), f"verify missed a {fault}")
        for (name, read), expected in truth.items():
            outcomes[judge(name, read, expected, file, held, fault)] += 1
        file.write_bytes(data)
    return f"{wanted:,} flips and truncations, all found by verify. Answers: {dict(outcomes)}"


def judge(name, read, expected, file, held, fault):
    try:
        db = PerfDb.open(name)
        answer = read(db)
    except StorageError as error:
        require(str(file) in str(error) and file.parent.name == "snapshots", f"after a {fault}: {error}")
        return "refused"
    if answer == expected:
        return "same"
    require(any(str(file) in problem for problem in db.damage), f"a {fault} changed an answer in silence")
    if read is rows_of:
        require(
            answer == {key: row for key, row in expected.items() if key not in held}, f"a {fault} harmed other rows"
        )
    return "changed, with the file named"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"kills": 200, "writers": 8, "runs": 5, "faults": 1000, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="by each writer" if name == "runs" else None)
    parser.add_argument("--at", help="an empty prefix on S3 to work under, which is not cleared afterwards")
    options = parser.parse_args()
    rng, started = random.Random(options.seed), time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="warptune-durability-") as folder:
        root = locate(options.at or folder)
        make_base(root / "base")
        print(kills(root, options.kills, rng), flush=True)
        print(crowd(root, options.writers, options.runs), flush=True)
        print(faults(root, options.faults, rng), flush=True)
        print(prune_kills(root, options.kills // 4, rng))
    own_s = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    print(f"{time.perf_counter() - started:.0f} s, with {own_s:.0f} s of CPU in the checking process")


if __name__ == "__main__":
    main()
