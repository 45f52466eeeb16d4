import functools
import math

import jax
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.spatial.distance import cdist, pdist

from jaxld import datasets

KEY = jax.random.key(0)
GENERATORS = {
    **{attack: functools.partial(datasets.corrupted_gaussian, attack=attack) for attack in datasets.ATTACKS},
    "gaussian": datasets.gaussian_lower_bound,
    "covariance": datasets.covariance_lower_bound,
    "moment": functools.partial(datasets.moment_lower_bound, moments=2),
    "hidden_direction": functools.partial(datasets.hidden_direction, moments=2),
}


def junk_of(attack, rows=20_000, dim=32, alpha=0.05):
    sample = datasets.corrupted_gaussian(KEY, rows, dim, alpha, attack)
    return (sample.x - sample.mean)[~sample.is_inlier].astype(float)


def groups(x, radius):
    """The centres and sizes of well-separated groups."""
    centres, sizes = [], []
    while len(x):
        near = np.linalg.norm(x - x[0], axis=1) < radius
        centres.append(x[near].mean(axis=0))
        sizes.append(near.sum())
        x = x[~near]
    return np.array(centres), np.array(sizes)


def is_standard_normal(values):
    return stats.kstest(np.ravel(values), "norm").pvalue > 1e-3


@pytest.mark.parametrize("name", GENERATORS)
def test_samples_are_shuffled_reproducible_and_have_the_stated_inliers(name):
    sample = GENERATORS[name](KEY, 5000, 16, 0.07)
    assert (sample.x.shape, sample.x.dtype, sample.alpha) == ((5000, 16), np.float32, 0.07)
    assert sample.is_inlier.sum() == 350
    assert 130 < sample.is_inlier[:2500].sum() < 220
    assert np.linalg.norm(sample.x[sample.is_inlier].mean(axis=0) - sample.mean) < 0.4 < np.linalg.norm(sample.mean)
    np.testing.assert_array_equal(sample.x, GENERATORS[name](jax.random.PRNGKey(0), 5000, 16, 0.07).x)
    assert not np.array_equal(sample.x, GENERATORS[name](jax.random.key(1), 5000, 16, 0.07).x)


@pytest.mark.parametrize("name", [*datasets.ATTACKS, "gaussian", "hidden_direction"])
def test_inliers_are_gaussian(name):
    sample = GENERATORS[name](KEY, 2000, 8, 0.25)
    assert is_standard_normal(sample.x[sample.is_inlier] - sample.mean)


@pytest.mark.parametrize("attack", datasets.ATTACKS)
def test_attacks_take_any_shape_and_share(attack):
    for rows, dim, alpha in [(1, 2, 0.1), (2, 1, 0.5), (7, 300, 0.3), (1001, 2, 0.01), (999, 3, 0.9), (50, 4, 1)]:
        sample = datasets.corrupted_gaussian(KEY, rows, dim, alpha, attack)
        assert sample.x.shape == (rows, dim)
        assert np.isfinite(sample.x).all()
        assert sample.is_inlier.sum() == math.ceil(alpha * rows)


def test_decoys_are_copies_of_the_inliers():
    junk = junk_of("decoys", dim=4, alpha=0.5)
    assert np.linalg.norm(junk.mean(axis=0)) == pytest.approx(7, abs=0.05)
    np.testing.assert_allclose(np.cov(junk.T), np.eye(4), atol=0.06)
    # Four decoys, with the inliers a regular simplex of side 7.
    variances = np.linalg.eigvalsh(np.cov(junk_of("decoys", dim=6, alpha=0.2).T))
    np.testing.assert_allclose(variances, [1, 1, 1, *[1 + 49 / 8] * 3], rtol=0.05)


def test_far_junk_reaches_every_scale():
    counts, _ = np.histogram(np.linalg.norm(junk_of("far_junk"), axis=1), [0, 20, 1e2, 1e3, 1e4, 1.001e5])
    assert counts.sum() == 19_000
    assert counts.min() > 1500


@pytest.mark.parametrize(("attack", "distance", "sigma"), [("fog", 6, 1.5), ("shell", math.sqrt(32), 0.3)])
def test_single_groups(attack, distance, sigma):
    junk = junk_of(attack)
    assert np.linalg.norm(junk.mean(axis=0)) == pytest.approx(distance, abs=0.05)
    np.testing.assert_allclose(junk.std(axis=0), sigma, rtol=0.03)


def test_spikes_and_crumbs_are_too_light_to_be_answers():
    assert set(groups(junk_of("spikes"), 1)[1]) == {250}
    crumbs = junk_of("crumbs")
    assert set(groups(crumbs[np.linalg.norm(crumbs, axis=1) > 25], 14)[1]) == {50}


def test_line_passes_through_the_inliers():
    junk = junk_of("line", dim=4)
    np.testing.assert_allclose(np.linalg.eigvalsh(junk.T @ junk / len(junk)), [1, 1, 1, 1 + 400 + 6400 / 12], 0.05)


def test_many_directions_are_orthogonal():
    centres, _ = groups(junk_of("many_directions"), 8)
    np.testing.assert_allclose(centres @ centres.T, 100 * np.eye(20), atol=1.5)


@pytest.mark.parametrize(("alpha", "distance"), [(0.01, 6), (0.25, 1.2)])
def test_hidden_leaves_no_trace_in_the_covariance(alpha, distance):
    sample = datasets.corrupted_gaussian(KEY, 100_000, 8, alpha, "hidden")
    near = sample.x[np.linalg.norm(sample.x - sample.mean, axis=1) < 25]
    variances = np.linalg.eigvalsh(np.cov(near.T))
    assert variances[-1] < 1.08 * variances[0]
    assert np.linalg.norm(near.mean(axis=0) - sample.mean) == pytest.approx((1 - alpha) * distance, abs=0.05)


@pytest.mark.parametrize(("dim", "components"), [(8, 2), (8, 8), (2, 30), (1, 5), (16, 100)])
@pytest.mark.parametrize("spread", [1, 50])
def test_mixture_separation_is_exact(dim, components, spread):
    sigmas = np.geomspace(1, spread, components)
    model = datasets.spherical_mixture(KEY, 10, dim, components, 6, sigmas=sigmas).model
    units = np.add.outer(sigmas, sigmas)[np.triu_indices(components, 1)] / 2
    assert np.min(pdist(model.means) / units) == pytest.approx(6, rel=1e-4)


def test_mixture_rows_follow_the_model():
    sample = datasets.spherical_mixture(KEY, 10_000, 5, 3, 8, weights=[1, 2, 5], sigmas=[0.5, 1, 3], junk=0.2)
    model, clean = sample.model, sample.labels >= 0
    means, sigmas, labels = np.asarray(model.means), np.asarray(model.sigmas), sample.labels[clean]
    assert (sample.x.shape, sample.x.dtype) == ((10_000, 5), np.float32)
    np.testing.assert_array_equal(np.bincount(sample.labels + 1), [2000, 1000, 2000, 5000])
    np.testing.assert_allclose(model.weights, [1 / 8, 2 / 8, 5 / 8])
    assert float(model.outlier_fraction) == pytest.approx(0.2)
    assert set(sample.labels[:100]) == {-1, 0, 1, 2}
    assert is_standard_normal((sample.x[clean] - means[labels]) / sigmas[labels, None])
    assert np.min(cdist(sample.x[~clean], means) / sigmas) > 8
    assert 40 < groups(sample.x[~clean], 8)[1].max() <= 55


def test_mixture_of_one_component():
    sample = datasets.spherical_mixture(KEY, 500, 3, 1, 5)
    assert not sample.labels.any()
    assert is_standard_normal(sample.x - np.asarray(sample.model.means))


@pytest.mark.parametrize(("alpha", "moments"), [(0.5, 1), (0.1, 2), (0.01, 3), (1e-3, 4), (1e-5, 6), (1e-5, 10)])
def test_density_matches_gaussian_moments_at_the_largest_distance(alpha, moments):
    density = datasets.MomentMatchingDensity(alpha, moments)

    def moment(k):
        pieces = [(-15, -1), (-1, 1), (1, 15 + density.distance)]
        return sum(integrate.fixed_quad(lambda t: t**k * density.pdf(t), *piece, n=100)[0] for piece in pieces)

    for k in range(moments + 1):
        assert moment(k) == pytest.approx(stats.norm.moment(k), abs=1e-7)
    assert abs(moment(moments + 1) - stats.norm.moment(moments + 1)) > 1e-4
    # The junk's density touches zero, so the shift has no room to grow.
    assert 0 <= density.junk_pdf(np.linspace(-1, 1, 10_001)).min() < 1e-6


def test_distance_for_one_moment_has_a_closed_form():
    # p(t) = -3/2 alpha / (1 - alpha) distance t, which meets the standard density at t = 1.
    assert datasets.MomentMatchingDensity(0.01, 1).distance == pytest.approx(99 * stats.norm.pdf(1) / 1.5)


def follows(values, density):
    t = np.linspace(-10, 15, 100_001)
    cdf = integrate.cumulative_trapezoid(density.pdf(t), t, initial=0)
    return stats.kstest(values, lambda v: np.interp(v, t, cdf)).pvalue > 1e-3


def test_hidden_direction_is_gaussian_but_for_one_direction():
    sample = datasets.hidden_direction(KEY, 50_000, 4, 0.01, 2)
    density = datasets.MomentMatchingDensity(0.01, 2)
    along = sample.x @ sample.mean / density.distance
    assert follows(along, density)
    assert not is_standard_normal(along)
    assert is_standard_normal(sample.x @ np.linalg.svd(sample.mean[None])[2][1:].T)
    np.testing.assert_allclose(np.cov(sample.x.T), np.eye(4), atol=0.03)


@pytest.mark.parametrize("name", ["gaussian", "covariance", "moment"])
def test_lower_bounds_do_not_give_away_the_axis(name):
    sample = GENERATORS[name](KEY, 20_000, 12, 0.1)
    axis = sample.mean.argmax()
    np.testing.assert_array_equal(sample.plausible_means, sample.mean[axis] * np.eye(12))
    assert stats.ks_2samp(sample.x[:, axis], np.delete(sample.x, axis, axis=1).ravel()).pvalue > 1e-3


def test_gaussian_lower_bound_is_alpha_times_the_largest_density():
    sample = datasets.gaussian_lower_bound(KEY, 40_000, 8, 0.25)
    densities = np.array([stats.multivariate_normal(mean).pdf(sample.x) for mean in sample.plausible_means])
    # Importance weights: each Gaussian integrates to 1 only if the rows have that density.
    np.testing.assert_allclose(np.mean(densities / (0.25 * densities.max(axis=0)), axis=1), 1, atol=0.03)


def test_covariance_lower_bound_has_bounded_inliers():
    sample = datasets.covariance_lower_bound(KEY, 80_000, 3, 0.125)
    assert set(np.unique(sample.x)) == {-2, 0, 2}
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(sample.x[sample.is_inlier].T)), [0, 1, 1], atol=0.06)


def test_moment_lower_bound_has_inliers_with_gaussian_low_moments():
    sample = datasets.moment_lower_bound(KEY, 100_000, 3, 0.1, 2)
    inliers = sample.x[sample.is_inlier]
    assert follows(sample.x.ravel(), datasets.MomentMatchingDensity(0.1, 2))
    assert is_standard_normal(inliers[:, sample.mean.argmax()] - sample.mean.max())
    np.testing.assert_allclose(np.cov(inliers.T), np.eye(3), atol=0.05)


@pytest.mark.parametrize("generator", GENERATORS.values(), ids=GENERATORS)
def test_bad_common_arguments_are_named(generator):
    bad = [("key", 0), ("key", jax.random.split(KEY)), ("rows", 0), ("rows", 1e3), ("dim", -1)]
    for name, value in [*bad, ("alpha", 0), ("alpha", 1.5), ("alpha", math.nan)]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            generator(**{"key": KEY, "rows": 10, "dim": 8, "alpha": 0.25, name: value})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("key", lambda: jax.jit(lambda key: datasets.corrupted_gaussian(key, 10, 2, 0.5, "fog"))(KEY)),
        ("attack", lambda: datasets.corrupted_gaussian(KEY, 10, 2, 0.5, "mist")),
        ("dim", lambda: datasets.gaussian_lower_bound(KEY, 10, 10, 0.1)),
        ("alpha", lambda: datasets.covariance_lower_bound(KEY, 10, 2, 0.6)),
        ("moments", lambda: datasets.hidden_direction(KEY, 10, 2, 0.1, 0)),
        ("moments", lambda: datasets.hidden_direction(KEY, 10, 2, 0.1, 11)),
        ("components", lambda: datasets.spherical_mixture(KEY, 10, 2, 0, 5)),
        ("separation", lambda: datasets.spherical_mixture(KEY, 10, 2, 3, -1)),
        ("weights", lambda: datasets.spherical_mixture(KEY, 10, 2, 3, 5, weights=[1, 2])),
        ("sigmas", lambda: datasets.spherical_mixture(KEY, 10, 2, 3, 5, sigmas=0)),
        ("junk", lambda: datasets.spherical_mixture(KEY, 10, 2, 3, 5, junk=1)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call()
