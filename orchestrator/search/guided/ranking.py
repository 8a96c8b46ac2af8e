"""Pure jobs that rank one solver's configs for one geometry, by expected improvement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warptune.orchestrator.search.guided import gaussian_process
from warptune.orchestrator.search.guided.features import ConfigEncoder, Floats, Ints, identities

_SCREENED = 256  # by their mean, which is cheap, before their variance is worked out
_SHORTLIST = 96
COST_EXPONENT = 0.6  # under 1, since a new binary also teaches more than the gain that is expected of it
_SHARED_CREDIT = 0.25  # of what a new binary is expected to gain on other geometries, which must still measure it

_SOFTENING = 0.3  # added to speeds before their logarithm, so that the very slow and the failed do not dominate
_NOISE = 0.03**2
_UNEXPLAINED = 0.01**2
_LEVEL_SPREAD = 0.3


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranking:
    """A model job's result: the configs to try next on one geometry."""

    problem: int
    solver: int
    configs: list[tuple[int, float]]  # in order, each with the share of the best time that it is expected to save
    log_params: Floats | None = None  # the Gaussian process's, if the job fitted them


def expected_improvement(lead: Floats, variance: Floats) -> Floats:
    """Expected improvement: the mean amount by which a normal variable with the mean `lead` passes zero."""
    spread = np.sqrt(np.maximum(variance, 1e-9))
    z = np.minimum(np.abs(lead) / spread, 30)
    # The normal tail by Borjesson and Sundberg's fraction, since NumPy has no erf.
    tail = 1 - z / (0.661 * z + 0.339 * np.sqrt(z * z + 5.51))
    return np.asarray(np.maximum(lead, 0) + spread * tail * np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi))


def kriging_believer(
    lead: Floats, covariance: Floats, noise: float, pending: int, count: int, weights: Floats | float = 1.0
) -> list[tuple[int, float]]:
    """Picks a varied batch by the kriging believer: one by one, as if each earlier pick had come out as predicted.

    The first `pending` rows are picked already. Returns positions among the others, with their expected improvements.
    These count by their `weights` in the choice.
    """
    total = min(len(lead), pending + count)
    variance, factors = covariance.diagonal().copy(), np.zeros((total, len(lead)))
    free, chosen = np.ones(len(lead), dtype=bool), []
    for step in range(total):
        pick = step
        if step >= pending:
            gain = expected_improvement(lead, variance)
            pick = int(np.where(free, gain * weights, -1).argmax())
            chosen.append((pick - pending, float(gain[pick])))
        free[pick] = False
        lead = lead - max(lead[pick], 0)
        factors[step] = covariance[pick] - factors[:step, pick] @ factors[:step]
        factors[step] /= np.sqrt(max(variance[pick], 0) + noise)
        variance -= factors[step] ** 2
    return chosen


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingJob:
    """Ranks the candidates with a Gaussian process, whose hyperparameters it fits first if that is due."""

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
    costs: Floats  # of the candidates, over that of one whose binary exists
    sharers: Ints  # rows in `geometries` of the others that are being searched
    log_params: Floats
    fit_steps: int
    exploration: float = 1.0  # from 0 to 1
    most_added_trust: float = 0.0  # the share by which results may strengthen the prior
    count: int

    def __call__(self) -> Ranking:
        scores, features = _scores(self.speeds), self.encoder.features(self.measured)
        terms = self.encoder.prior(self.measured, features, len(scores))
        data = gaussian_process.Observations(
            configs=features,
            identities=identities(self.measured),
            geometries=self.geometries,
            owners=self.owners,
            scores=scores - terms.sum(axis=1),
        )
        log_params = gaussian_process.fit(data, self.log_params, self.fit_steps)
        process = gaussian_process.GaussianProcess(
            data, gaussian_process.perturb(log_params, self.seed, self.exploration)
        )
        chosen = self._choose(process, scores, 1 + process.correct(terms, self.most_added_trust))
        unit = float(self.speeds.std()) or 1.0
        return Ranking(
            problem=self.problem,
            solver=self.solver,
            configs=[(config, gain * unit) for config, gain in chosen],
            log_params=log_params if self.fit_steps else None,
        )

    def _choose(
        self, process: gaussian_process.GaussianProcess, scores: Floats, trust: Floats
    ) -> list[tuple[int, float]]:
        """Picks by gain for cost. A new binary is credited with what it may gain on the other geometries too."""
        pending, own_scores = len(self.pending), scores[self.owners == 0]
        positions = np.vstack([self.pending, self.positions])
        features = self.encoder.features(positions)
        costs = np.concatenate([np.ones(pending), self.costs**COST_EXPONENT])
        similarity = process.similarity(features, identities(positions))
        means = process.means(similarity) + (self.encoder.prior(positions, features, len(scores)) @ trust)[:, None]
        lead = means[:, 0] - (own_scores if len(own_scores) else means[:, 0]).max()

        rows = _leading(lead - np.log(costs) / 2, pending, max(_SCREENED, self.count))
        explained = process.explained(similarity[rows])
        variance = process.variance - np.einsum("ij,ij->i", explained, explained)
        gain = expected_improvement(lead[rows], variance) + 1e-12
        elsewhere = expected_improvement(means[rows][:, self.sharers] - scores.max(), variance[:, None]).sum(axis=1)
        credit = 1 + _SHARED_CREDIT * (1 - 1 / costs[rows]) * np.minimum(elsewhere / gain, len(self.sharers))
        kept = _leading(gain * credit / costs[rows], pending, max(_SHORTLIST, self.count))
        rows, credit = rows[kept], credit[kept]

        covariance = process.covariance(features[rows], explained[kept])
        chosen = kriging_believer(lead[rows], covariance, process.noise, pending, self.count, credit / costs[rows])
        return [(self.candidates[rows[pending + n] - pending], value * credit[pending + n]) for n, value in chosen]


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


@dataclass(frozen=True, slots=True, kw_only=True)
class WarmStartJob:
    """Ranks configs for a new geometry by Bayesian linear regression on thoroughly searched neighbours.

    The Gaussian process sees a few hundred results and smooths over them. Where neighbours have measured the same
    configs, their times say more: their mean is the prediction, and how they differ is what a trial can reveal.
    """

    problem: int
    solver: int
    theirs: Floats  # speeds, NaN if unknown. A row per neighbour, nearest first; columns: measured, pending, candidates
    own: Floats  # speeds of the measured
    pending: int
    candidates: Sequence[int]
    count: int

    def __call__(self) -> Ranking:
        mean, basis = self._prior()
        measured, taken = len(self.own), len(self.own) + self.pending
        if measured:
            # Own speeds are relative to the best so far, which is about as fast as the neighbours found it.
            scores = np.log(self.own * max(np.exp(mean[:measured].max()) - _SOFTENING, 0) + _SOFTENING)
            seen = basis[:, :measured]
            mean = mean + (_posterior_covariance(seen) @ seen @ (scores - mean[:measured]) / _NOISE) @ basis
        tried, chosen = list(range(taken)), []
        for _ in range(min(self.count, len(self.candidates))):
            leader = max(tried, key=mean.__getitem__, default=int(mean.argmax()))
            apart = basis - basis[:, [leader]]
            variance = np.sum(apart * (_posterior_covariance(basis[:, tried]) @ apart), axis=0) + _UNEXPLAINED
            gain = expected_improvement(mean - mean[leader], variance) if tried else np.exp(mean)
            gain[tried] = -1
            tried.append(int(gain.argmax()))
            chosen.append((self.candidates[tried[-1] - taken], float(gain.max())))
        return Ranking(problem=self.problem, solver=self.solver, configs=chosen)

    def _prior(self) -> tuple[Floats, Floats]:
        """Each config's mean score, and rows whose standard normal blend is the geometry's departure from that."""
        known = ~np.isnan(self.theirs)
        typical = np.nansum(self.theirs, axis=0) / (known.sum(axis=0) + 0.5)  # shrunk, since few may vouch for it
        scores = np.log(np.where(known, self.theirs, typical) + _SOFTENING)
        weights = 1 / np.arange(1, len(scores) + 1)
        weights /= weights.sum()
        mean = weights @ scores
        return mean, np.vstack([(scores - mean) * np.sqrt(weights)[:, None], np.full(len(mean), _LEVEL_SPREAD)])


def _posterior_covariance(seen: Floats) -> Floats:
    """The blend's covariance once the configs with these columns are measured."""
    return np.asarray(np.linalg.inv(np.eye(len(seen)) + seen @ seen.T / _NOISE), dtype=np.float64)
