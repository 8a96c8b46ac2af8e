import math

import numpy as np
import pytest

from warptune.orchestrator.search.guided.features import ConfigEncoder, geometry_features
from warptune.orchestrator.search.guided.gaussian_process import GaussianProcess, Observations, fit, prior_log_params
from warptune.orchestrator.search.guided.ranking import expected_improvement, kriging_believer


def observations():
    rng = np.random.default_rng(0)
    identities = np.arange(70) % 50
    configs, owners = rng.random((50, 3))[identities], rng.integers(3, size=70)
    scores = np.sin(6 * configs[:, 0])
    return Observations(
        configs=configs, identities=identities, geometries=rng.random((3, 2)), owners=owners, scores=scores
    )


def test_the_gradient_is_that_of_the_likelihood():
    data, log_params = observations(), prior_log_params(3, 2)

    def likelihood(at):
        whitener = GaussianProcess(data, at)._inverse_cholesky
        return np.log(whitener.diagonal()).sum() - 0.5 * np.sum((whitener @ data.scores) ** 2)

    steps = np.eye(len(log_params)) * 1e-4
    expected = [(likelihood(log_params + step) - likelihood(log_params - step)) / 2e-4 for step in steps]
    assert GaussianProcess(data, log_params).gradient() == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_a_config_that_nobody_tried_stays_in_doubt_beside_one_that_was():
    data = observations()
    process, twins = GaussianProcess(data, prior_log_params(3, 2)), data.configs[[np.argmin(data.owners)] * 2]
    cross = process.similarity(twins, np.array([data.identities[np.argmin(data.owners)], -1]))
    tried, untried = process.covariance(twins, process.explained(cross)).diagonal()
    assert 0 < 3 * tried < untried


def test_a_fit_finds_the_feature_that_matters():
    log_params = fit(observations(), prior_log_params(3, 2), 10)
    assert log_params[3] > log_params[4:6].max() + 2


@pytest.mark.parametrize("z", [-2, -0.5, 0, 1, 4])
def test_improvement_matches_the_closed_form(z):
    exact = z * (1 + math.erf(z / 2**0.5)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    assert expected_improvement(np.array([2.0 * z]), np.array([4.0]))[0] == pytest.approx(2 * exact, rel=0.02)


def test_a_batch_avoids_the_twin_of_a_pending_config():
    covariance = np.array([[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]])
    assert [n for n, _ in kriging_believer(np.array([0, 0, -0.2]), covariance, 0.01, pending=1, count=2)] == [1, 0]


def test_features_ignore_the_order_of_values():
    listed, shuffled = ConfigEncoder([[1, 2, 3, 8], ["a", "b", "c"]]), ConfigEncoder([[8, 1, 3, 2], ["c", "a", "b"]])
    assert (listed.features(np.array([[3, 0], [2, 2]])) == shuffled.features(np.array([[0, 1], [2, 0]]))).all()


def test_equal_products_share_a_feature_and_their_number_is_bounded():
    products = ConfigEncoder([[2, 4, 8], [3, 6, 12]]).features(np.array([[0, 2], [2, 0], [2, 2]]))[:, -1]
    assert products[0] == pytest.approx(products[1]) != products[2]
    assert ConfigEncoder([[1, 2, 4]] * 40).width < 2 * 40


def test_geometries_of_any_type_are_told_apart():
    base = {"n": 4, "alpha": -0.5, "flag": True, "dtype": "f32"}
    changes = [{}, {"n": 0}, {"alpha": 2.0}, {"flag": False}, {"dtype": "f16"}, {}]
    features = geometry_features([base | change for change in changes], [""] * 5 + ["other"])
    assert np.isfinite(features).all()
    assert len(np.unique(features, axis=0)) == 6
