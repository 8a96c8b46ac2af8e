"""Starts or joins Ray. Nothing else may import Ray first: it reads some of its settings on import."""

import concurrent.futures.thread  # noqa: F401  # imported later, amid a fork by Ray's thread, its fork hooks would raise
import contextlib
import logging
import os
import secrets
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path

from warptune.orchestrator.cluster.session import fork_server
from warptune.tasks.core.errors import ClusterError, IsolationError, OptionError, SetupError, describe_exception
from warptune.tasks.core.host import scratch_folder
from warptune.tasks.core.platform import ray_environment
from warptune.tasks.core.versions import RAY

_ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, each worker builds its own environment
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray 2.55 hides the GPUs from actors that reserve none, and warns
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM over, and dump a stack for it
}
_JOINED = {  # Ray prints these on the driver's stdout, whatever its logging settings, and the run reports them itself
    "RAY_DEDUP_LOGS_SKIP_REGEX": "A worker died or was killed|has been marked dead|Raylet is terminated"
}
_RAYS_PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"  # after which it ends a process that has lost the head
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on 127.0.0.1 only
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # a container's /dev/shm is often tiny
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one to the home folder. It keeps the first it reads
}
_LEAVING_LIMIT_S = 15  # leaving a cluster may hang if its head has died
_LONGEST_FOLDER = 43  # Ray adds 64 bytes, and a socket's path may have 107


class Session:
    """A connection to Ray, made on its own thread so that it overlaps with planning and Ctrl-C cannot cut it short.

    The thread stays until `close`, since the kernel ends Ray's processes with the thread that started them.
    """

    def __init__(self, address: str | None, processes: int) -> None:
        """`processes`: how many actors an embedded Ray should have processes ready for."""
        self._address, self._processes = address, processes
        self.folder: Path | None = None  # an embedded Ray's
        self.started: Future[None] = Future()
        self.imported = threading.Event()  # from then on, other threads may import an embedded Ray too
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._live, name="warptune-ray", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._address is None or self.started.done():  # a join that hangs has nothing to clean up
            self._thread.join(None if self._address is None else _LEAVING_LIMIT_S)

    def _live(self) -> None:
        try:
            with self._connected():
                self.started.set_result(None)
                self._closing.wait()
        except Exception as error:
            if not self.started.done():
                self.started.set_exception(self._explained(error))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        RAY.refuse_older(version("ray"))
        with contextlib.ExitStack() as stack:
            # The caller's own session is used and left as it is.
            is_ours = not is_ray_running()
            if is_ours:
                stack.enter_context(_without_rays_advice())
                settings = _ALWAYS | ray_environment() | (_EMBEDDED if self._address is None else _JOINED)
                stack.enter_context(_environment(settings))
            if is_ours and self._address is None:
                stack.enter_context(self._embedded())
            time_to_save = {_RAYS_PATIENCE: str(round(600 + head_patience_s()))}
            with _environment(time_to_save if is_ours and self._address else {}):
                from warptune.orchestrator.cluster.session import joining

                if is_ours and self._address is not None:
                    stack.enter_context(joining.joined(self._address))
            RAY.require(version("ray"), joining.self_test)
            yield

    @contextlib.contextmanager
    def _embedded(self) -> Iterator[None]:
        short = len(os.fsencode(tempfile.gettempdir())) + len("/warptune-12345678") <= _LONGEST_FOLDER
        with scratch_folder(None if short else "/tmp") as self.folder, contextlib.ExitStack() as stack:
            server = stack.enter_context(fork_server.started(self.folder))  # it imports Ray while this process does
            try:
                from warptune.orchestrator.cluster.session import embedded

                self.imported.set()
                stack.enter_context(embedded.started(self.folder, self._processes, server))
                if RAY.is_newer(version("ray")):
                    embedded.self_test()
            except (ImportError, AttributeError, TypeError, IsolationError) as error:
                cause = f"it cannot be started privately on this machine ({describe_exception(error)})"
                refusal = RAY.refusal(version("ray"), cause)
                raise SetupError(f"{refusal} Or start Ray yourself, and give --address.") from error
            yield

    def _explained(self, error: Exception) -> SetupError:
        if isinstance(error, SetupError):
            return error
        cause = describe_exception(error).splitlines()[0]
        if self._address is None:
            return SetupError(f"Ray did not start: {cause}")
        is_unreachable = isinstance(error, OSError) and bool(error.errno or isinstance(error, TimeoutError))
        if is_unreachable:
            fix = "Check the address, and that the head is running."
        elif "auth" in cause.lower():
            fix = "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN_PATH to a copy of the head's token file."
        else:
            fix = (
                "Check that this machine is one of its nodes, with its Ray and Python versions, and that RAY_AUTH_MODE "
                "and the token in RAY_AUTH_TOKEN_PATH are the cluster's."
            )
        return ClusterError(f"cannot join the Ray cluster at {self._address}: {cause}\n{fix}", is_unreachable)


def cluster_address(given: str | None) -> str | None:
    """The cluster to join: the one given, or a Ray Job's own."""
    client = sys.modules.get("ray.util.client")
    if "://" in (given or "") or (given is None and client and client.ray.is_connected()):
        raise OptionError(
            f"{f'--address {given}' if given else 'this program uses Ray Client'}: a run's driver must be on a node of "
            "the cluster. Run it on one with the head's HOST:6379, or as a Ray Job:\n"
            "  ray job submit --working-dir . -- warptune tune ..."
        )
    if given is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return os.environ.get("RAY_ADDRESS") or "auto"
    return given


def head_patience_s() -> float:
    """How long a run bears a silent head: half as long as Ray does, so that it can save in a caller's session too."""
    return float(os.environ.get(_RAYS_PATIENCE) or 60) / 2


def is_ray_running() -> bool:
    return sys.modules.get("ray") is not None and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def _without_rays_advice() -> Iterator[None]:
    """Hides Ray's warnings, and its request for ipywidgets when a notebook imports it. Neither is for our users."""
    widgets = logging.getLogger("ray.widgets")
    level = widgets.level
    widgets.setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"ray(\.|$)")  # `catch_warnings` would undo other threads' changes
    ours = warnings.filters[0]
    try:
        yield
    finally:
        widgets.setLevel(level)
        warnings.filters = [one for one in warnings.filters if one is not ours]


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
