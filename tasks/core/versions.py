"""Which versions of Triton, Ray and NVRTC have been tested, and what becomes of the others."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from warptune.tasks.core.errors import SetupError, VersionWarning, describe_exception


@dataclass(frozen=True)
class SupportedVersions:
    """The tested series of one library. `.ci/versions` runs the oldest."""

    name: str
    oldest: str
    newest: str
    packages: tuple[str, str]  # pip's names for the oldest and the newest
    admitted: set[str] = field(default_factory=set)  # the newer versions that passed in this process

    def require(self, version: str, self_test: Callable[[], object]) -> None:
        """Refuses an older version. A newer one gets one warning, or is refused if `self_test` raises."""
        self.refuse_older(version)
        if self.is_newer(version) and version not in self.admitted:
            try:
                self_test()
            except Exception as error:
                cause = describe_exception(error).splitlines()[-1]
                raise self.refusal(version, f"it fails the self-test ({cause})") from error
            self.admitted.add(version)
            warnings.warn(f"{self.name} {version} is {self.remark}.", VersionWarning, stacklevel=2)

    def refuse_older(self, version: str) -> None:
        if _series(version) < _series(self.oldest):
            raise self.refusal(version, "it is too old")

    def is_newer(self, version: str) -> bool:
        return _series(version) > _series(self.newest)

    @property
    def remark(self) -> str:
        return f"newer than the tested {self.oldest} to {self.newest}, but passed the self-test"

    def refusal(self, version: str, cause: str) -> SetupError:
        old, new = self.packages
        nearest = f"{old}>={self.oldest}" if _series(version) < _series(self.oldest) else f"{new}=={self.newest}.*"
        return SetupError(
            f"cannot use {self.name} {version}: {cause}. warptune is tested with {self.name} {self.oldest} to "
            f"{self.newest}. Install '{nearest}'."
        )


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


TRITON = SupportedVersions("Triton", "3.5", "3.9", ("triton", "triton"))
RAY = SupportedVersions("Ray", "2.55", "2.61", ("ray", "ray"))
NVRTC = SupportedVersions("NVRTC", "12.8", "13.5", ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"))
