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
    with pytest.warns(RuntimeWarning, match="Raise eps"):
        result = jaxld.robust_mean(corrupted("far_junk", alpha=0.6).x, 0.05, sigma=1.0, key=KEY)
    assert result.status is Status.TOO_MUCH_JUNK


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize(("distance", "width"), [(5, 0), (5, 0.1), (5, 0.5), (3, 0.1), (1e4, 0.1)])
@pytest.mark.parametrize("eps", [0.3, 0.43, 0.47])
def test_a_tight_minority_cannot_take_over(eps, distance, width, sigma):
    junk = round(eps * ROWS)
    x = in_a_row(np.random.default_rng(0), (ROWS - junk, 0, 1), (junk, distance, width))
    result = jaxld.robust_mean(x, eps, sigma=sigma, key=KEY)
    assert result.ok and np.linalg.norm(result.mean) < min(0.3, result.radius)


def test_a_tight_minority_that_touches_the_inliers_cannot_take_over():
    x = in_a_row(np.random.default_rng(0), (1060, 0, 1), (940, 3, 0.5))
    assert np.linalg.norm(jaxld.robust_mean(x, 0.47, sigma=1.0, key=KEY).mean) < 0.6  # the plain mean is 1.4 off


def test_a_tight_majority_is_kept():
    x = in_a_row(np.random.default_rng(0), (1040, 0, 0.1), (960, 5, 1))
    assert np.linalg.norm(jaxld.robust_mean(x, 0.48, key=KEY).mean) < 0.03
