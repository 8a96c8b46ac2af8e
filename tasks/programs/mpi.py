"""How a program's ranks are started."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from warptune.tasks.core.errors import SetupError
from warptune.tasks.programs.processes import search_path

_FORKER = "mpiexec.gforker"
# Each rank is placed by warptune. The user's own environment overrides all of these.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}  # as in most containers
_OFF_THE_NETWORK = {"UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo", "OMPI_MCA_btl": "^tcp"}


def find_mpiexec() -> Path:
    found = shutil.which("mpiexec", path=search_path())
    if found is None:
        raise SetupError(
            "a solver with ranks= needs mpiexec, which is neither beside Python nor on PATH. "
            "Install an MPI (pip install mpich), or give the solver a launcher=."
        )
    return Path(found)


def default_launcher(hosts: Sequence[str]) -> list[str]:
    """The `mpiexec` command for these hosts, of which there is one for each rank."""
    mpiexec = find_mpiexec()
    if len(set(hosts)) > 1:
        return [str(mpiexec), "-n", str(len(hosts)), "-host", ",".join(hosts)]
    # MPICH's usual launcher listens on every network interface, even for one machine. This one opens no port.
    forker = mpiexec.resolve().with_name(_FORKER)
    return [str(forker if forker.exists() else mpiexec), "-n", str(len(hosts))]


def lingers(launcher: Sequence[str]) -> bool:
    """Whether a launcher often spins for two seconds after its last rank has ended, with nothing to clean up."""
    return bool(launcher) and Path(launcher[0]).name == _FORKER


def default_settings(hosts: Sequence[str]) -> dict[str, str]:
    return _UNBOUND | _AS_ROOT | (_OFF_THE_NETWORK if len(set(hosts)) == 1 else {})
