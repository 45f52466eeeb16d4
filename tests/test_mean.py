import jax
import numpy as np
import pytest
from common import DIM, KEY, ROWS, corrupted, in_a_row
from sklearn.datasets import load_wine

import jaxld
from jaxld import Status, datasets
from jaxld._core.quantiles import weighted_quantiles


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


def test_one_slightly_wide_direction_among_many_is_found():
    x = np.random.default_rng(0).standard_normal((8000, 64), np.float32)
    x[:800] = 0.7 * x[:800] + 3 * np.eye(64)[0]
    assert abs(jaxld.robust_mean(x, 0.1, sigma=1.0, key=KEY).mean[0]) < 0.1  # the plain mean is 0.3 off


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
    "half zeros": lambda rng: rng.exponential(size=(ROWS, DIM)) * (rng.random((ROWS, DIM)) < 0.5),
    "flat": lambda rng: rng.random((ROWS, DIM)),
    "rounded": lambda rng: np.round(3 * rng.standard_normal((ROWS, DIM))),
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


@pytest.mark.parametrize("kind", ["skewed", "rare events", "counts", "half zeros", "flat", "rounded"])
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


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("eps", "distance", "width"), [(0.1, 3, 0.1), (0.1, 4, 1), (0.2, 3.5, 1), (0.4, 3, 1), (0.4, 5, 1)]
)
def test_near_junk_without_sigma_in_any_direction_and_units(eps, distance, width, mixed):
    rng, junk = np.random.default_rng(0), round(eps * ROWS)
    z = rng.standard_normal((ROWS, DIM))
    z[:junk, 0] = width * z[:junk, 0] + distance
    mixing = (rng.normal(size=(DIM, DIM)) if mixed else np.eye(DIM)) * np.geomspace(1e-3, 1e3, DIM)
    result = jaxld.robust_mean(np.float32(z @ mixing), eps, key=KEY)
    error = np.linalg.norm(np.linalg.solve(mixing.T, result.mean) - z[junk:].mean(0))
    assert result.ok and error < abs(np.median(z[:, 0]))


def test_scattered_junk_across_a_thin_class():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 1)) + 0.01 * rng.standard_normal((400, 20))
    x[:80] += 0.1 * rng.standard_normal((80, 20))
    result = jaxld.robust_mean(np.float32(x), 0.2, key=KEY)
    assert np.mean(result.row_weights[:80] > 0) < 0.05 and np.mean(result.row_weights[80:] > 0) > 0.98


def test_one_shifted_column_of_a_small_measured_table():
    x, labels = load_wine(return_X_y=True)
    x, errors = x[labels == 1], []
    for column in np.eye(x.shape[1]):
        spoiled = x + 6 * np.outer(np.arange(len(x)) < 14, column * x.std(0))
        errors.append(abs((jaxld.robust_mean(spoiled, 0.25, key=KEY).mean - x[14:].mean(0)) / x.std(0) @ column))
    assert np.mean(errors) < 0.2  # the plain mean is 1.2 off


def test_a_heavy_tail_is_not_taken_for_a_group():
    x = np.random.default_rng(0).lognormal(size=(ROWS, DIM))
    result = jaxld.robust_mean(x, 0.25, key=KEY)
    assert result.ok and np.mean(result.row_weights > 0) > 0.9


@pytest.mark.parametrize("count", [100, ROWS])
def test_a_second_group_heavier_than_eps_is_kept_and_reported(count):
    x = in_a_row(np.random.default_rng(0), (3 * count // 5, 0, 1), (2 * count // 5, 8, 1))
    with pytest.warns(RuntimeWarning, match="Raise eps"):
        np.testing.assert_allclose(jaxld.robust_mean(x, 0.05, key=KEY).mean, x.mean(0), atol=40 / count)


def test_class_means_from_noisy_labels_under_jit_vmap_and_grad():
    """There are fewer rows in a class than columns, and the columns' spreads differ as an embedding's do."""
    rng, spreads = np.random.default_rng(0), 2 * np.arange(1, 65) ** -0.7
    centres, labels = 1.5 * spreads * rng.standard_normal((10, 64)), np.arange(256) % 10
    x = np.float32(centres[labels] + spreads * rng.standard_normal((256, 64)))
    noisy = np.where(rng.random(256) < 0.3, rng.integers(10, size=256), labels)
    members = np.float32(noisy == np.arange(10)[:, None])

    def total(x):
        result = jax.vmap(lambda weight: jaxld.robust_mean(x, 0.4, sample_weight=weight, key=KEY))(members)
        return result.mean[:, 0].sum(), (result.mean, result.row_weights)

    gradient, (means, row_weights) = jax.jit(jax.grad(total, has_aux=True))(x)
    np.testing.assert_allclose(gradient[:, 0], row_weights.sum(0), atol=1e-6)
    oracle = np.array([x[(noisy == label) & (labels == label)].mean(0) for label in range(10)])
    errors = [np.linalg.norm(found - centres, axis=1).mean() for found in (np.asarray(means), oracle)]
    assert errors[0] < 1.25 * errors[1]


def test_columns_that_share_a_unit_are_not_standardised():
    """The junk is plain in the one wide column, and would be lost among 63 standardised others."""
    x = np.random.default_rng(0).standard_normal((30, 64), np.float32)
    x[:, 0] = 6 * (x[:, 0] + 4 * (np.arange(30) < 9))
    assert abs(jaxld.robust_mean(x, 0.35, key=KEY).mean[0] - x[9:, 0].mean()) < 4  # the plain mean is 7 off


def test_what_a_jitted_caller_does_not_read_is_not_computed():
    def program(field):
        call = jax.jit(lambda x: getattr(jaxld.robust_mean(x, 0.1, key=KEY), field))
        return call.lower(jax.ShapeDtypeStruct((256, 64), float)).as_text()

    assert "custom_call" in program("radius") and "custom_call" not in program("mean")


@pytest.mark.parametrize("count", [8, 30])
def test_a_few_rows_are_trimmed_on_the_word_of_eps(count):
    x = np.random.default_rng(0).standard_normal((count, 3), np.float32)
    x[:2] += 5
    assert not jaxld.robust_mean(x, 2.5 / count, key=KEY).row_weights[:2].any()


def test_junk_in_one_of_many_columns():
    x = np.random.default_rng(0).standard_normal((12, 1000), np.float32)
    x[:2, 5] = 1e4
    assert abs(jaxld.robust_mean(x, 0.2, key=KEY).mean[5]) < 1


@pytest.mark.parametrize(
    ("count", "columns", "status"), [(100, 1, Status.OK), (120, 1, Status.MISSING_VALUES), (300, DIM, Status.OK)]
)
@pytest.mark.filterwarnings("ignore:MISSING_VALUES")
def test_rows_with_some_cells_missing_are_reported_beyond_a_twentieth(count, columns, status):
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[:count, :columns] = np.nan
    result = jaxld.robust_mean(x, 0.2, key=KEY)
    assert result.status is status and np.linalg.norm(result.mean - x[count:].mean(0)) < 0.02


@pytest.mark.parametrize("sigma", [None, 1.0])
@pytest.mark.parametrize("count", [3, 5, 20, 200])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_radius_holds_on_few_rows_with_uneven_weights(count, sigma):
    rng = np.random.default_rng(0)
    for _ in range(40):
        x, weight = rng.standard_normal((count, 1), np.float32), rng.uniform(0.3, 1, count)
        junk = np.cumsum(weight) <= 0.15 * weight.sum()
        x[junk] = rng.uniform(0, 6)
        result = jaxld.robust_mean(x, 0.15, sigma=sigma, sample_weight=weight, key=KEY)
        assert abs(result.mean[0]) <= result.radius and (count < 20 or result.radius < 20)


@pytest.mark.parametrize("sigma", [None, 1.0])
def test_a_majority_of_huge_rows_is_the_answer(sigma):
    x = in_a_row(np.random.default_rng(0), (1600, 1e25, 1), (400, 0, 1))
    result = jaxld.robust_mean(x, 0.2, sigma=sigma, key=KEY)
    assert result.ok and abs(float(result.mean[0]) - 1e25) <= result.radius < 1e20


@pytest.mark.parametrize("sigma", [None, 1.0])
@pytest.mark.parametrize("unit", [1e-33, 1e36])
def test_any_unit_that_float32_holds(unit, sigma):
    x = in_a_row(np.random.default_rng(0), (1600, 0, 1), (400, 10, 1))
    result = jaxld.robust_mean(x * np.float32(unit), 0.2, sigma=sigma and unit, key=KEY)
    assert result.ok and np.linalg.norm(np.asarray(result.mean, float) / unit - x[:1600].mean(0)) < 0.01
    assert result.distances(np.full(DIM, 3e38, np.float32)) > 100


@pytest.mark.parametrize("shape", [(600, 5), (15, 20), (12, 1000)])
def test_padding_changes_nothing(shape):
    """Outside `jit`, small tables are padded."""
    x = np.float32(np.random.default_rng(0).standard_normal(shape) * np.geomspace(0.1, 10, shape[1]))
    padded, exact = jaxld.robust_mean(x, 0.1, key=KEY), jax.jit(lambda x: jaxld.robust_mean(x, 0.1, key=KEY))(x)
    assert jax.tree.map(np.shape, padded) == jax.tree.map(np.shape, exact)
    np.testing.assert_allclose(padded.row_weights, exact.row_weights, atol=1e-4)
    np.testing.assert_allclose(padded.radius, exact.radius, rtol=0.01)
    np.testing.assert_allclose(padded.distances(x + 1), exact.distances(x + 1), rtol=0.01)


def test_weighted_quantiles_are_numpys():
    rng = np.random.default_rng(0)
    values = np.float32(np.round(rng.standard_normal((101, 4)), 1) * [1e-30, 1, 1e30, 1] + [0, 0, 0, 1e6])
    weight, levels = np.float32(rng.random(101)), np.float32([0.1, 0.5, 0.7, 0.9])
    expected = np.diag(np.quantile(values, levels, axis=0, weights=weight, method="inverted_cdf"))
    np.testing.assert_array_equal(jax.jit(weighted_quantiles)(values, weight / weight.sum(), levels), expected)
