import math

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from jaxld import datasets, multifilter, theory

KEY = jax.random.key(0)


def errors(candidates, means):
    return cdist(np.atleast_2d(means), candidates).min(axis=1)


@pytest.mark.parametrize("attack", datasets.ATTACKS)
@pytest.mark.parametrize(("dim", "resolution"), [(1, 0.1), (2, 0.1), (3, 0.5)])
def test_error_and_length_are_bounded_under_attack(attack, dim, resolution):
    sample, u = datasets.corrupted_gaussian(KEY, 2000, dim, 0.1, attack), theory.subgaussian_u(0.1)
    candidates = theory.minimax_decode(sample.x, 0.1, u)
    assert candidates.shape[1] == dim
    assert len(candidates) <= 11
    assert errors(candidates, sample.mean) <= (2 + resolution) * u


def test_every_mean_of_the_lower_bound_is_covered():
    sample, u = datasets.covariance_lower_bound(KEY, 500, 4, 0.2), theory.bounded_covariance_u(0.2)
    candidates = theory.minimax_decode(sample.x, 0.2, u, resolution=u)
    assert errors(candidates, sample.plausible_means).max() <= 3 * u


def test_one_dimension_against_all_windows():
    rng = np.random.default_rng(0)
    x = np.sort(np.concatenate([rng.uniform(0, 12, 300), rng.uniform(30, 33, 100)])).astype(np.float32)
    locations = np.linspace(-5, 40, 9001)
    held = np.sum(np.abs(x - locations[:, None]) < 1, axis=1)
    candidates = theory.minimax_decode(x, 0.1, 1, resolution=0.01)
    assert errors(candidates, locations[held >= 40, None]).max() <= 2.01
    assert errors(locations[held >= 39, None], candidates).max() <= 0.01


@pytest.mark.parametrize("seed", [4, 6])
def test_entries_that_share_their_rows_are_struck(seed):
    # Any point within u of two of the four rows could be the mean. With these seeds the axis test keeps so much more
    # than those that a greedy cover takes three entries, where two are allowed.
    rng = np.random.default_rng(seed)
    x = np.cumsum(rng.uniform(-1.5, 1.5, (4, 4)), axis=0).astype(np.float32)
    locations = rng.uniform(x.min(axis=0) - 1, x.max(axis=0) + 1, (200_000, 4))
    plausible = locations[np.sum(cdist(locations, x) < 1, axis=1) >= 2]
    candidates = theory.minimax_decode(x, 0.5, 1)
    assert len(candidates) <= 2
    assert errors(candidates, plausible).max() <= 2.5


def test_separate_groups_each_get_an_accurate_candidate():
    sample = datasets.spherical_mixture(KEY, 4000, 2, 8, 30)
    candidates = theory.minimax_decode(sample.x, 1 / 8, theory.subgaussian_u(1 / 8))
    assert len(candidates) == 8
    assert pdist(candidates).min() > 25
    assert errors(candidates, sample.model.means).max() < 0.4


@pytest.mark.filterwarnings("error")
def test_wild_rows_are_junk_and_units_do_not_matter():
    rng = np.random.default_rng(0)
    far = rng.standard_normal((600, 2)) * np.geomspace(1e3, 1e37, 600)[:, None]
    broken = np.tile([[np.nan, 0], [np.inf, 1], [2, -np.inf]], (400, 1))
    x = np.concatenate([1e4 + rng.standard_normal((200, 2)), far, broken]).astype(np.float32)
    for unit in [1, 2.0**-40]:
        candidates = theory.minimax_decode(unit * x, 0.1, theory.subgaussian_u(0.1, sigma=unit))
        np.testing.assert_allclose(candidates / unit, [[1e4, 1e4]], atol=0.4)


@pytest.mark.parametrize("x", [np.arange(200).reshape(100, 2), np.full((5, 2), np.nan)])
def test_no_group_gives_an_empty_list(x):
    assert theory.minimax_decode(x, 0.5, 1).shape == (0, 2)


@pytest.mark.parametrize(("dim", "alpha"), [(3, 0.002), (4, 0.05), (5, 1), (10_000, 0.5)])
def test_large_grids_are_refused(dim, alpha):
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        theory.minimax_decode(np.zeros((2, dim)), alpha, 1)


@pytest.mark.parametrize(("dim", "alpha"), [(2, 0.003), (3, 0.003), (4, 0.051)])
def test_the_stated_limits_are_allowed(dim, alpha):
    np.testing.assert_array_equal(theory.minimax_decode(np.zeros((2, dim)), alpha, 1), np.zeros((1, dim)))


@pytest.mark.parametrize("alpha", [1, 0.1, 1e-3])
def test_u_leaves_at_most_a_twentieth_of_alpha_in_the_tails(alpha):
    u = theory.subgaussian_u(alpha, 3)
    assert 2 * stats.norm(scale=3).sf(u) <= alpha / 20
    assert 2 * stats.rayleigh(scale=3).sf(u) == pytest.approx(alpha / 20)  # Rayleigh's tail is the sub-Gaussian bound
    # Mass alpha / 20 at distance u, and the rest at 0, uses up a moment bound exactly.
    assert alpha / 20 * theory.bounded_covariance_u(alpha, 3) ** 2 == pytest.approx(9)
    heavy = stats.t(5)
    u = theory.bounded_moment_u(alpha, 4, heavy.moment(4))
    assert alpha / 20 * u**4 == pytest.approx(heavy.moment(4))
    assert 2 * heavy.sf(u) <= alpha / 20


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda: theory.minimax_decode(np.zeros((2, 2, 2)), 0.5, 1)),
        ("x", lambda: theory.minimax_decode([], 0.5, 1)),
        ("alpha", lambda: theory.minimax_decode([0], 0, 1)),
        ("u", lambda: theory.minimax_decode([0], 0.5, math.nan)),
        ("resolution", lambda: theory.minimax_decode([0], 0.5, 1, resolution=0)),
        ("alpha", lambda: theory.subgaussian_u(2)),
        ("sigma", lambda: theory.bounded_covariance_u(0.1, -1)),
        ("order", lambda: theory.bounded_moment_u(0.1, 0, 1)),
        ("bound", lambda: theory.bounded_moment_u(0.1, 4, math.inf)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call()


def test_degree_outlook_forecasts_the_certificate_on_a_gaussian():
    rows, dim, alpha = 20_000, 8, 0.01
    x, weight = np.random.default_rng(0).standard_normal((rows, dim), np.float32), np.full(rows, 1 / rows, np.float32)
    subset = multifilter.Subset.of(x, weight, 1.0, 1.0, multifilter.Tails.of(weight, alpha, dim))
    outlooks = theory.degree_outlook(alpha, rows, dim, up_to=3)
    spectra = {d: multifilter.spectral_check(subset, d, jax.random.key(0)) for d in (1, 2, 3)}
    measured = [multifilter.certificate(subset, spectrum, d) for d, spectrum in spectra.items()]
    np.testing.assert_allclose([outlook.radius for outlook in outlooks], measured, rtol=0.1)
    assert [outlook.features for outlook in outlooks] == [8, 36, 120]
    assert len(theory.degree_outlook(alpha, rows, dim=1000)) == 2
