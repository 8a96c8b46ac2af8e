"""What a look-up gives. Programs import this, so it needs no NumPy or Arrow."""

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from warptune.storage.heuristics.rule import Choice
from warptune.tasks.values import Scalar

if TYPE_CHECKING:
    from warptune.tasks.records import Entry

Row = dict[str, Any]  # an `Entry`'s values. Importing the records would take a tenth of a program's start-up


def as_entry(row: Row) -> "Entry":
    from warptune.tasks.records import Entry

    return Entry(**row)


class ReadOnly(dict[str, Scalar]):
    """Answers are remembered, so a caller's change would reach every later caller."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("an answer's config and geometry cannot be changed. Change a copy: dict(answer.config).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Scalar]]]:
        return dict, (dict(self),)


class Answer(NamedTuple):
    solver: str
    config: dict[str, Scalar]
    match: str  # "exact", "predicted" or "default"
    why: str  # empty if exact
    operation: str
    device: str
    geometry: dict[str, Scalar]
    row: Row | None = None  # if exact
    ranking: tuple[Choice, ...] = ()  # if predicted: best first, legal or not, and then the default
    is_legal: bool = True  # false if the spec or the caller refused even the default
    doubt: str = ""  # the end of `why`, if the solver may not apply and nothing checked that

    @property
    def entry(self) -> "Entry | None":
        return as_entry(self.row) if self.row else None

    def to_json(self) -> dict[str, Any]:
        from warptune.tasks.records import Entry

        if self.entry:
            return self.entry.to_json() | {"match": self.match}
        known = {name: getattr(self, name, None) for name in Entry.__dataclass_fields__}
        ranking = [{"solver": choice.solver, "config": choice.config} for choice in self.ranking]
        return known | {"confirmed": False, "ties": 0, "match": self.match, "why": self.why, "ranking": ranking}

    def __repr__(self) -> str:
        return f"Answer(solver={self.solver!r}, config={self.config!r}, match={self.match!r}, why={self.why!r})"
