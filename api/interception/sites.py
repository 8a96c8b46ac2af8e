"""Launches a kernel with the config that a policy chose. A repeated launch costs one look in a dict."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from warptune.interception.kernels import Hooked, Kernel, Launch, is_tensor_like, outline
from warptune.tasks.triton import compat

_REMEMBERED = 16_384
_HASHED_AS_THEY_ARE = (int, bool, float, str, type(None))
_UNDER_TUNERS: dict[int, Any] = {}  # by id

Count = Callable[[], None] | None  # is called at each repeat of a launch
Started = Callable[[Any], Count]  # is given the config, once the first launch has succeeded


class Policy(Protocol):
    """Decides a kernel's configs. It is asked once for each kind of launch."""

    def candidates(self, launch: Launch) -> Iterable[Any]:
        """`triton.Config`s, of which the first that fits the GPU is used. None leaves the launch to Triton."""

    def starting(self, launch: Launch, hooked: Hooked | None) -> Started:
        """Called just before the launch. `hooked` is None if Triton is still to choose a config and run its hook."""


class _Choice(NamedTuple):
    config: Any
    keywords: dict[str, Any]
    counter: Count


class _Watched(dict[str, Any]):
    """A hook's arguments, which note the names that it reads."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Site:
    """One kernel, and the configs that its launches have been given."""

    def __init__(self, kernel: Kernel, policy: Policy) -> None:
        self._kernel, self._policy = kernel, policy
        self._readers: dict[tuple[Any, ...], Callable[[tuple[Any, ...]], object]] = {}  # by names and types
        self._choices: dict[object, _Choice] = {}
        self._tuning_keys: set[str] = set()

    def run(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        values = (*arguments, *named.values())
        form = (*named, *map(type, values))
        read = self._readers.get(form) or self._add_reader(
            form, values, [*self._kernel.names[: len(arguments)], *named]
        )
        choice = self._choices.get(key := read(values))
        if choice is None:
            return self._first(key, arguments, named)
        config, keywords, count = choice
        if count:
            count()
        if config is None:
            return self._kernel.untuned(*arguments, **named)
        if config.pre_hook:
            config.pre_hook({**dict(zip(self._kernel.names, arguments, strict=False)), **named, **keywords})
        return self.start(config, keywords, arguments, named)

    def start(self, config: Any, keywords: dict[str, Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if tuner := self._kernel.tuner:
            tuner.best_config = self._kernel.decorated.best_config = config  # libraries size later work by it
            return tuner.fn.run(*arguments, **named, **keywords)
        return self._kernel.untuned(*arguments, **named | keywords)

    def _first(self, key: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        launch, failure = Launch(self._kernel, arguments, named), None
        for config in self._policy.candidates(launch):
            keywords = {} if config is None else self._kernel.keywords(config)
            hooked = None if config is None else Hooked(config, self._run_hooks(launch, config, keywords))
            started = self._policy.starting(launch, hooked)
            if config is None:
                result = self._kernel.untuned(*arguments, **named)
            else:
                try:
                    result = self.start(config, keywords, arguments, named)
                except compat.unlaunchable_errors() as error:
                    failure = failure or error
                    continue
            if len(self._choices) >= _REMEMBERED:
                self._choices.clear()
            self._choices[key] = _Choice(config, keywords, started(config))
            return result
        if failure:
            raise failure
        return self._kernel.untuned(*arguments, **named)

    def _run_hooks(self, launch: Launch, config: Any, keywords: dict[str, Any]) -> set[str]:
        """Runs what Triton would at a first launch: the reset that follows its timing, and the config's hook."""
        shown, tuner = _Watched(launch.positional | launch.named | keywords), self._kernel.tuner
        if tuner and not launch.is_warmup and len(launch.allowed) > 1:
            key = compat.tuning_key(tuner, launch.given)
            if key not in self._tuning_keys:
                self._tuning_keys.add(key)
                compat.reset(tuner, dict(shown))
        if config.pre_hook:
            config.pre_hook(shown)
        return shown.read

    def _add_reader(self, form: tuple[Any, ...], values: tuple[Any, ...], names: list[str]) -> Any:
        """Compiles the function that makes a key of such arguments. Its text holds only positions."""
        parts, tensors = [], []
        for n, (name, value) in enumerate(zip(names, values, strict=False)):
            if name == "grid" or (self._kernel.ignores(name, type(value)) and name not in self._kernel.options):
                continue
            if is_tensor_like(value) and hasattr(value, "shape") and isinstance(value.shape, tuple):
                parts.append(f"v[{n}].dtype, v[{n}].shape, (p{n} := v[{n}].data_ptr()) & 15")
                tensors.append(f"p{n}")
            else:
                parts.append(f"v[{n}]" if type(value) in _HASHED_AS_THEY_ARE else f"outline(v[{n}])")
        if len(tensors) > 1:
            listed = ", ".join(tensors)
            parts.append(f"len({{{listed}}}) < {len(tensors)} and aliases({listed})")
        scope = {"outline": outline, "aliases": lambda *addresses: tuple(map(addresses.index, addresses))}
        reader = self._readers[form] = eval(f"lambda v: (form, {', '.join(parts)})", scope | {"form": object()})
        return reader


class _Router:
    """Finds the site of each kernel that Triton is asked to launch."""

    def __init__(self, policy_of: Callable[[Kernel], Policy | None]) -> None:
        self._policy_of, self._lock = policy_of, threading.RLock()
        self._sites: dict[int, tuple[Any, Site | None]] = {}  # holds each kernel, so that its id is not reused

    def route(self, kernel: Any, untuned: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        site = (self._sites.get(id(kernel)) or self._add(kernel, untuned))[1]
        return site.run(arguments, named) if site else untuned(kernel, *arguments, **named)

    def _add(self, decorated: Any, untuned: Any) -> tuple[Any, Site | None]:
        with self._lock:
            is_tuner = isinstance(decorated, compat.autotuner_class())
            kernel = Kernel(decorated, decorated if is_tuner else None, partial(untuned, decorated))
            is_free = is_tuner or id(decorated) not in _UNDER_TUNERS
            if is_tuner:
                claim(kernel.innermost)
                if kernel.is_interpreted:
                    compat.time_without_driver(decorated)
            policy = self._policy_of(kernel) if is_free else None
            if len(self._sites) >= _REMEMBERED:  # some programs make an autotuner for each launch
                self._sites.clear()
            return self._sites.setdefault(id(decorated), (decorated, Site(kernel, policy) if policy else None))


def claim(function: Any) -> None:
    """Notes that a jit function gets its configs from a decorator, and so is no plain kernel."""
    _UNDER_TUNERS[id(function)] = function


def intercept(policy_of: Callable[[Kernel], Policy | None], with_plain_kernels: bool) -> None:
    """From now on, each kernel of this process is launched by its policy, if it has one. Replaces an earlier call."""
    router = _Router(policy_of)
    compat.route_tuners(router.route)
    if with_plain_kernels:
        compat.route_jit_functions(router.route)
