"""A mixture uses a row's other cells where some are NaN."""

import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, gaps, mixture
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

import jaxld
from jaxld.sklearn import RobustMixture


def with_gaps(x, share):
    return np.float32(np.where(np.random.default_rng(0).random(x.shape) < share, np.nan, x))


def test_a_fit_averages_the_cells_that_are_there():
    data = mixture(separation=16)
    x = with_gaps(data.x, 0.1)
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    means = [np.nanmean(x[data.labels == j], axis=0) for j in range(3)]
    assert fit.ok and len(fit.weights) == 3 and gaps(means, fit).min(1).max() < 0.03 and fit.outlier_fraction < 0.01
    np.testing.assert_allclose(fit.sigmas, 1, atol=0.04)
    assert adjusted_rand_score(data.labels, RobustMixture(ALPHA, random_state=0).fit_predict(x)) > 0.98


@pytest.mark.parametrize("kind", ["spheres", "tilted", "many columns"])
def test_the_density_is_the_marginal_one(kind):
    rng = np.random.default_rng(0)
    if kind == "many columns":
        x = load_digits().data + rng.standard_normal((1797, 64))
    else:
        x = mixture().x @ (np.eye(DIM) + 0.4 * rng.standard_normal((DIM, DIM))) * np.geomspace(0.1, 10, DIM)
    fit = jaxld.learn_mixture(np.float32(x), 0.05, covariance="spherical" if kind == "spheres" else "auto", key=KEY)
    rows, parts = with_gaps(x[:12], 0.15), list(zip(np.float64(fit.means), np.float64(fit.covariances()), strict=True))
    expected = [
        logsumexp([multivariate_normal(m[seen], c[seen][:, seen]).logpdf(row[seen]) for m, c in parts], b=fit.weights)
        for row, seen in zip(rows, ~np.isnan(rows), strict=True)
    ]
    np.testing.assert_allclose(fit.log_prob(rows), expected, atol=0.02)


def test_a_saved_fit_whose_round_components_have_no_axes():
    shapes = {"units": np.ones(3), "basis": np.zeros((0, 3)), "axes": np.zeros((1, 0, 0)), "residuals": [1.0]}
    shapes |= {"residual_dim": 3.0, "residual_weight": 1.0}
    model = jaxld.Mixture(np.zeros((1, 3)), 2.0, **{f"shape_{name}": value for name, value in shapes.items()})
    expected = [multivariate_normal(np.zeros(dim), 4).logpdf(np.ones(dim)) for dim in (2, 3)]
    np.testing.assert_allclose(model.log_prob(np.float32([[1, np.nan, 1], [1, 1, 1]])), expected, rtol=1e-5)


def test_a_row_with_infinity_or_most_cells_missing_is_junk():
    data = mixture()
    fit, rows = jaxld.learn_mixture(data.x, ALPHA, key=KEY), np.tile(data.model.means[0], (3, 1))
    rows[0, :4], rows[1, :5], rows[2, 0] = np.nan, np.nan, np.inf
    assert fit.predict(rows).tolist() == [0, -1, -1] and np.isfinite(fit.log_prob(rows)).tolist() == [
        True,
        False,
        False,
    ]


def test_derivatives_pass_over_missing_cells():
    x = with_gaps(np.random.default_rng(0).standard_normal((ROWS, DIM)), 0.1)
    gradient = np.asarray(jax.grad(lambda x: jaxld.learn_mixture(x, ALPHA, size=8, key=KEY).means[0, 0])(x))
    assert np.isfinite(gradient).all() and not gradient[np.isnan(x)].any()
    np.testing.assert_allclose(gradient.sum(0), np.eye(DIM)[0], atol=1e-4)
