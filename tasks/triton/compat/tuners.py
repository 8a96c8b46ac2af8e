"""Triton's autotuners, their configs, and heuristics."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Tuner(NamedTuple):
    """What `@triton.autotune` was given."""

    configs: list[Any]
    reset_to_zero: list[str]
    pre_hook: Callable[..., object] | None  # the user's own, which replaces `reset_to_zero`
    pruning: tuple[Any, ...]  # empty if it prunes nothing
    prune: Callable[[Sequence[Any], dict[str, Any]], list[Any]]  # (configs, arguments by name)


def autotuner_class() -> type:
    from triton.runtime.autotuner import Autotuner

    kind: type = Autotuner
    return kind


def tuner_of(decorated: Any) -> Tuner | None:
    from triton.runtime.autotuner import Autotuner

    decorated = getattr(decorated, "replaced_tuner", decorated)  # of `@wt.tuned`
    if not isinstance(decorated, Autotuner):
        return None
    early, model = decorated.early_config_prune, decorated.perf_model
    is_overridden = type(decorated).prune_configs is not Autotuner.prune_configs

    def prune(configs: Sequence[Any], arguments: dict[str, Any]) -> list[Any]:
        tuner = copy.copy(decorated)
        if early:  # it looks for an argument among the positional ones or the keywords, as its program passes it
            tuner.early_config_prune = lambda configs, named, **_: early(configs, named, **named)
        return pruned(tuner, configs, arguments, {})

    pruning = (early, model, decorated.configs_top_k, type(decorated).prune_configs if is_overridden else None)
    return Tuner(
        configs=list(decorated.configs),
        reset_to_zero=list(decorated.reset_to_zero),
        pre_hook=decorated.pre_hook if decorated.user_defined_pre_hook else None,
        pruning=pruning if early or model or is_overridden else (),
        prune=prune,
    )


def heuristics_of(decorated: Any) -> Mapping[str, Any]:
    from triton.runtime.autotuner import Heuristics

    return dict(decorated.values) if isinstance(decorated, Heuristics) else {}


def is_config(thing: object) -> bool:
    from triton import Config

    return isinstance(thing, Config)


def make_config(values: Mapping[str, Any]) -> Any:
    """The `triton.Config` of a config of ours."""
    from triton import Config

    options = {name: values[name] for name in ("num_warps", "num_stages", "num_ctas", "maxnreg") if name in values}
    return Config({name: value for name, value in values.items() if name not in options}, **options)


def values_of(config: Any) -> dict[str, Any]:
    """The values of a `triton.Config`, as a config of ours has them."""
    return {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}


def pruned(tuner: Any, configs: Sequence[Any], positional: dict[str, Any], named: dict[str, Any]) -> list[Any]:
    """The configs that an autotuner would time for a launch. `positional` are its positional arguments, by name."""
    tuner = copy.copy(tuner)
    tuner.configs, tuner.nargs = list(configs), positional
    return list(tuner.prune_configs(dict(named)))


def tuning_key(tuner: Any, arguments: Mapping[str, Any]) -> str:
    """What tells apart the launches for which an autotuner would time its configs again."""
    dtypes = [one.dtype for one in arguments.values() if hasattr(one, "dtype")]
    return repr([*(arguments.get(name) for name in tuner.keys), *dtypes])


def reset(tuner: Any, arguments: dict[str, Any]) -> None:
    """Does what an autotuner does between timing its configs and the real launch: `reset_to_zero`."""
    tuner.pre_hook(arguments, reset_only=True)


def unlaunchable_errors() -> tuple[type[Exception], ...]:
    """The errors for which Triton's autotuner passes over a config."""
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, CompileTimeAssertionFailure, PTXASError


def time_without_driver(tuner: Any) -> None:
    """Lets an autotuner time interpreted kernels, for which Triton would ask a GPU's driver."""

    def do_bench(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        started = time.perf_counter()
        call()
        return [1e3 * (time.perf_counter() - started)] * len(quantiles)

    if getattr(tuner, "_do_bench", None) is None:
        vars(tuner).setdefault("do_bench", do_bench)


def as_one_config_tuner(target: Any, tuner: Any, prune: Callable[..., list[Any]]) -> None:
    """Gives `target` an autotuner's state, less its list. PyTorch's compiler never calls `run`, but it does prune."""
    state = {name: value for name, value in vars(tuner).items() if name != "configs"}
    vars(target).update(state, early_config_prune=prune, perf_model=None, configs_top_k=1.0)
