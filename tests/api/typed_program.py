"""A user's program that needs only `wt.` names to pass `mypy --strict`, which .ci/run checks. It is never run."""

from pathlib import Path

import warptune as wt


class Log:
    def note(self, text: str) -> None:
        print(text)

    def progress(self, progress: wt.Progress) -> None:
        ranks: tuple[wt.RankProgress, ...] = progress.ranks
        geometries: tuple[wt.GeometryProgress, ...] = progress.geometries
        print(progress.done, len(ranks), len(geometries))


class First:
    def __init__(self, search: wt.Search) -> None:
        self.space: wt.Space = search.spaces[0]
        self.hints: list[wt.Hint] = list(search.hints())

    def ask(self, problem: wt.SearchProblem, limit: int) -> list[wt.Candidate] | None:
        every = (wt.Candidate(0, index) for index in self.space.indices())
        return [one for one in every if problem.is_valid(one) and not problem.is_tried(one)][:limit] or None

    def tell(self, problem: wt.SearchProblem, candidate: wt.Candidate, time_us: float | None) -> None:
        pass


def strategy(search: wt.Search) -> wt.Strategy:
    return First(search)


def tune(observer: wt.Observer) -> tuple[tuple[wt.Winner, ...], tuple[wt.Unsolved, ...]]:
    shapes = [{"m": 64, "n": 64, "k": 64, "weight": 3}]
    result: wt.TuneResult = wt.tune("gemm", shapes=shapes, strategy=strategy, observer=observer, db=Path("tonight"))
    return result.winners, result.unsolved


def release() -> wt.Kernel | None:
    try:
        tune(Log())
    except wt.ClusterError as error:
        print(error.retryable)
    merged: wt.MergeResult = wt.merge([Path("tonight"), "last-night"], "perfdb")
    db: wt.Database = wt.open(f"perfdb@{merged.snapshot}")
    print(db.trials(where={"m": [64, 128]}, status="ok", stale=False), db.frame("finals", solver="tiled"))
    changes: wt.DiffResult = wt.diff("tuned.json", db, fail_slower=5)
    worst: tuple[wt.Change, ...] = changes.failed
    try:
        published: wt.PublishResult = wt.publish(db, Path("tuned.json"), max_configs=4, force=not worst)
    except wt.GateError as error:
        print(error.result.objections)
        return None
    page: wt.Report = wt.report(db, "report.html")
    table: wt.Table = wt.load(db, spec="gemm")
    answer: wt.Answer = table.select("gemm", m=64, n=64, k=64)
    print(published.entries, page.path, answer.config)
    return table.kernel("gemm", m=64, n=64, k=64)
