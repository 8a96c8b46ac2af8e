"""A pure job that ranks one solver's configs for one geometry with a Gaussian process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warptune.orchestrator.search.guided import gaussian_process
from warptune.orchestrator.search.guided.acquisition import Ranking, expected_improvement, kriging_believer
from warptune.orchestrator.search.guided.features import ConfigEncoder, Floats, Ints, identities

_SCREENED = 256  # by their mean, which is cheap, before their variance is worked out
_SHORTLIST = 96
_ODD_HANDICAP = 0.3  # standard deviations, for each value that is not a power of two. Results soon outweigh it


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingJob:
    """Fits the hyperparameters if that is due, and ranks the candidates by expected improvement."""

    problem: int
    solver: int
    seed: int
    encoder: ConfigEncoder
    geometries: Floats  # the one to rank for comes first
    measured: Ints  # value positions, a row for each result
    owners: Ints  # each result's row in `geometries`
    speeds: Floats  # its geometry's best time over its own; 0 for a failure
    pending: Ints  # value positions of the configs that are on their way to a result
    candidates: Sequence[int]
    positions: Ints  # of the candidates
    log_params: Floats
    fit_steps: int
    count: int

    def __call__(self) -> Ranking:
        scores = _scores(self.speeds)
        data = gaussian_process.Observations(
            configs=self.encoder.features(self.measured),
            identities=identities(self.measured),
            geometries=self.geometries,
            owners=self.owners,
            scores=scores + _ODD_HANDICAP * self.encoder.oddness(self.measured),
        )
        log_params = gaussian_process.fit(data, self.log_params, self.fit_steps)
        process = gaussian_process.GaussianProcess(data, gaussian_process.perturb(log_params, self.seed))
        chosen = self._choose(process, scores[self.owners == 0])
        unit = float(self.speeds.std()) or 1.0
        return Ranking(
            problem=self.problem,
            solver=self.solver,
            configs=[(config, gain * unit) for config, gain in chosen],
            log_params=log_params if self.fit_steps else None,
        )

    def _choose(self, process: gaussian_process.GaussianProcess, own_scores: Floats) -> list[tuple[int, float]]:
        pending = len(self.pending)
        positions = np.vstack([self.pending, self.positions])
        features = self.encoder.features(positions)
        cross = process.cross_covariance(features, identities(positions))
        mean = process.mean(cross) - _ODD_HANDICAP * self.encoder.oddness(positions)
        lead = mean - (own_scores if len(own_scores) else mean).max()

        rows = _leading(lead, pending, max(_SCREENED, self.count))
        explained = process.explained(cross[rows])
        gain = expected_improvement(lead[rows], process.variance - np.einsum("ij,ij->i", explained, explained))
        kept = _leading(gain, pending, max(_SHORTLIST, self.count))
        rows = rows[kept]

        covariance = process.covariance(features[rows], explained[kept])
        chosen = kriging_believer(lead[rows], covariance, process.noise, pending, self.count)
        return [(self.candidates[rows[pending + n] - pending], value) for n, value in chosen]


def _leading(values: Floats, pinned: int, count: int) -> Ints:
    """The first `pinned` rows, then the `count` highest of the rest."""
    return np.concatenate([np.arange(pinned), pinned + np.argsort(-values[pinned:], kind="stable")[:count]])


def _scores(speeds: Floats) -> Floats:
    """The values to fit: half speed, which ignores how slow the slow are, and half rank, which splits near ties."""
    ordered = np.sort(speeds)
    share = (np.searchsorted(ordered, speeds) + np.searchsorted(ordered, speeds, "right")) / (2 * len(speeds))
    normal_scores = share**0.14 - (1 - share) ** 0.14  # Tukey's stand-in for the normal quantile
    return _standardised(_standardised(speeds) + _standardised(normal_scores))


def _standardised(values: Floats) -> Floats:
    return np.asarray((values - values.mean()) / max(values.std(), 1e-9))
