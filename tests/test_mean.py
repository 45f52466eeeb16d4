import jax
import numpy as np
import pytest
from common import DIM, KEY, ROWS, corrupted, in_a_row

import jaxld
from jaxld import Status, datasets


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize(
    ("attack", "eps"), [("far_junk", 0.4), ("crumbs", 0.3), ("many_directions", 0.2), ("fog", 0.1)]
)
def test_close_to_the_inliers_own_mean(attack, eps, sigma):
    data = corrupted(attack, alpha=1 - eps)
    result = jaxld.robust_mean(data.x, eps, sigma=sigma, key=KEY)
    assert result.ok and 0.9 < result.sigma < 1.3
    assert np.linalg.norm(result.mean - data.x[data.is_inlier].mean(0)) < 0.12
    assert np.linalg.norm(result.mean - data.mean) <= result.radius < 3
    np.testing.assert_allclose(result.row_weights @ data.x, result.mean, atol=1e-3)


@pytest.mark.parametrize("distance", [1.5, 2, 3, 4, 6])
def test_junk_at_awkward_distances(distance):
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[:200] = 0.3 * x[:200] + distance * np.eye(DIM)[0]
    result = jaxld.robust_mean(x, 0.1, sigma=1.0, key=KEY)
    assert np.linalg.norm(result.mean) <= min(0.35, result.radius)


def test_clean_rows_are_all_kept_even_at_the_spectral_edge():
    x = np.random.default_rng(0).standard_normal((300, 300), np.float32)
    result = jaxld.robust_mean(x, 0.1, sigma=1.0, key=KEY)
    np.testing.assert_allclose(result.mean, x.mean(0), atol=1e-5)


def test_junk_with_the_inliers_norm_in_as_many_dimensions_as_rows():
    data = datasets.corrupted_gaussian(KEY, 300, 300, 0.9, "shell")
    result = jaxld.robust_mean(data.x, 0.1, sigma=1.0, key=KEY)
    np.testing.assert_array_equal(result.row_weights > 0, data.is_inlier)


def test_elongated_rows_are_not_junk():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32) * np.float32([10, 3, 1, 1, 1, 1, 0.1, 0])
    result = jaxld.robust_mean(x, 0.1, key=KEY)
    assert result.ok and np.mean(result.row_weights > 0) > 0.99 and 9 < result.sigma < 11


def test_more_junk_than_stated_is_reported():
    with pytest.warns(RuntimeWarning, match="Raise eps") as caught:
        result = jaxld.robust_mean(corrupted("far_junk", alpha=0.6).x, 0.05, sigma=1.0, key=KEY)
    assert result.status is Status.TOO_MUCH_JUNK and caught[0].filename == __file__


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize(("distance", "width"), [(5, 0), (5, 0.1), (5, 0.5), (3, 0.1), (1e4, 0.1)])
@pytest.mark.parametrize("eps", [0.3, 0.43, 0.47])
def test_a_tight_minority_cannot_take_over(eps, distance, width, sigma):
    junk = round(eps * ROWS)
    x = in_a_row(np.random.default_rng(0), (ROWS - junk, 0, 1), (junk, distance, width))
    result = jaxld.robust_mean(x, eps, sigma=sigma, key=KEY)
    assert result.ok and np.linalg.norm(result.mean) < min(0.3, result.radius)


def test_a_far_minority_beside_tied_values_never_sets_the_first_guess():
    for seed in range(30):
        x = np.round(2 * np.random.default_rng(seed).standard_normal(ROWS)) + 30 * (np.arange(ROWS) < 600)
        assert abs(jaxld.robust_mean(x, 0.3, key=jax.random.key(seed)).mean[0] - x[600:].mean()) < 0.1


def test_a_tight_minority_that_touches_the_inliers_cannot_take_over():
    x = in_a_row(np.random.default_rng(0), (1060, 0, 1), (940, 3, 0.5))
    assert np.linalg.norm(jaxld.robust_mean(x, 0.47, sigma=1.0, key=KEY).mean) < 0.6  # the plain mean is 1.4 off


def test_a_tight_majority_is_kept():
    x = in_a_row(np.random.default_rng(0), (1040, 0, 0.1), (960, 5, 1))
    assert np.linalg.norm(jaxld.robust_mean(x, 0.48, key=KEY).mean) < 0.03


CLEAN = {
    "skewed": lambda rng: rng.exponential(size=(ROWS, DIM)),
    "heavy-tailed": lambda rng: rng.standard_normal((ROWS, DIM)) / np.sqrt(rng.chisquare(3, (ROWS, 1))),
    "rare events": lambda rng: rng.random((ROWS, DIM)) < 0.005,
    "rare amounts": lambda rng: rng.exponential(size=(ROWS, DIM)) * (rng.random((ROWS, DIM)) < 0.1),
    "counts": lambda rng: rng.poisson(0.7, (ROWS, DIM)),
    "correlated": lambda rng: (
        rng.standard_normal((ROWS, DIM)) @ rng.normal(size=(DIM, DIM)) * np.geomspace(1e-3, 1e3, DIM)
    ),
}


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_rows_of_any_shape_keep_their_mean(kind):
    x = np.float32(CLEAN[kind](np.random.default_rng(0)))
    result = jaxld.robust_mean(x, 0.1, key=KEY)
    assert result.ok and np.linalg.norm((result.mean - x.mean(0)) / x.std(0)) < np.sqrt(DIM / ROWS)


@pytest.mark.parametrize("kind", ["skewed", "rare events", "counts"])
def test_one_clean_column_keeps_its_mean(kind):
    x = np.float32(CLEAN[kind](np.random.default_rng(0)))[:, 0]
    assert abs(jaxld.robust_mean(x, 0.1, key=KEY).mean[0] - x.mean()) < x.std() / np.sqrt(ROWS)


@pytest.mark.parametrize(("distance", "width"), [(4, 0), (6, 0), (6, 1), (1e6, 1)])
def test_junk_is_found_in_the_inliers_own_shape(distance, width):
    rng = np.random.default_rng(0)
    z, mixing = (
        in_a_row(rng, (1600, 0, 1), (400, distance, width)),
        rng.normal(size=(DIM, DIM)) * np.geomspace(0.01, 100, DIM),
    )
    result = jaxld.robust_mean(np.float32(z @ mixing), 0.2, key=KEY)
    assert result.ok and np.linalg.norm(np.linalg.solve(mixing.T, result.mean) - z[:1600].mean(0)) < 0.06


def test_junk_in_a_column_that_is_otherwise_constant():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[:, 0] = 1e6 * (np.arange(ROWS) < 100)
    assert abs(jaxld.robust_mean(x, 0.1, key=KEY).mean[0]) < 1e-3


def test_without_sigma_far_more_junk_than_stated_is_reported():
    with pytest.warns(RuntimeWarning, match="Raise eps"):
        result = jaxld.robust_mean(in_a_row(np.random.default_rng(0), (1400, 0, 1), (600, 10, 1)), 0.1, key=KEY)
    assert result.status is Status.TOO_MUCH_JUNK


@pytest.mark.parametrize("kind", ["noisy", "shifted beside a counter", "beside one heavy client"])
def test_a_few_wide_clients(kind):
    x, weight = np.random.default_rng(0).standard_normal((12, 1000), np.float32), np.ones(12)
    if kind == "shifted beside a counter":
        x[:3] += 10
        x[:, 0] = 1e5 * np.arange(12)
    else:
        x[:3] *= 6
    if kind == "beside one heavy client":
        weight[-1] = 13
    result = jaxld.robust_mean(x, 0.26, sample_weight=weight, key=KEY)
    assert result.ok and (np.asarray(result.row_weights) > 0).tolist() == [False] * 3 + [True] * 9


@pytest.mark.parametrize("sigma", [None, 3.0])
def test_distances_follow_the_shape_that_was_used_and_survive_saving(sigma, tmp_path):
    scales = np.linspace(0.5, 3, DIM)
    x = np.float32(np.random.default_rng(0).standard_normal((ROWS, DIM)) * scales)
    np.savez(tmp_path / "mean.npz", **jaxld.robust_mean(x, 0.1, sigma=sigma, key=KEY).to_dict())
    result = jaxld.RobustMean(**np.load(tmp_path / "mean.npz"))
    points = np.vstack([result.mean + np.diag(10 * scales), np.full(DIM, np.nan)])
    np.testing.assert_allclose(result.distances(points), np.append(10 * scales / (sigma or scales), np.inf), rtol=0.05)
