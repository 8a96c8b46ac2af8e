"""Finds a user's strategy, given as FILE.py:NAME."""

from pathlib import Path
from typing import cast

from warptune.orchestrator.search.protocol import StrategyFactory
from warptune.tasks.errors import OptionError, suggest
from warptune.tasks.loading import run_file


def load_strategy(choice: str | StrategyFactory) -> str | StrategyFactory:
    """Anything else is returned as it is, for `Options` to judge."""
    if not isinstance(choice, str) or not (":" in choice or choice.endswith(".py")):
        return choice
    file, _, name = choice.rpartition(":")
    if not file or not name.isidentifier():
        raise OptionError(f"--strategy: write {choice!r} as FILE.py:NAME, with the name of a class in that file.")
    try:
        text = Path(file).read_bytes()
    except OSError as error:
        raise OptionError(f"--strategy: cannot read {file}: {error.strerror}. Check the path.") from None
    module = run_file(str(Path(file).resolve()), text)
    if not callable(factory := vars(module).get(name)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise OptionError(f"--strategy: {file} has no class or function {name!r}. {suggest(name, own)}")
    return cast(StrategyFactory, factory)
