"""The thresholds, against directions and subsets chosen from the inliers to do the most harm."""

import jax
import numpy as np
import pytest

from jaxld.multifilter import Tails
from jaxld.multifilter.margins import LIFT
from jaxld.multifilter.tails import LEVELS
from jaxld.polynomials import basis_size, hermite_features

SHAPES = [(30, 2), (100, 12), (1000, 1), (1000, 64), (200, 300), (5000, 16)]


def tails_of(count, dim, heavy=False):
    return Tails.of(np.full(count, 1 / count, np.float32), 1.0, dim, heavy=heavy)


def worst_directions(z, count, rng):
    """Directions that push the `count`-th largest projection as far out as a local search can."""
    v = z[np.argsort(-np.linalg.norm(z, axis=1))[:8]] + 0.3 * rng.standard_normal((8, z.shape[1]))
    for step in range(80):
        v /= np.linalg.norm(v, axis=1, keepdims=True)
        yield v
        along = v @ z.T
        edge = -np.partition(-along, count - 1, axis=1)[:, count - 1 : count]
        # First the mean of the top rows, then the smoothed count of the rows past the edge.
        pull = along >= edge if step < 15 else np.exp(-(((along - edge) * 4) ** 2))
        pull = pull @ z / pull.sum(1, keepdims=True)
        v = pull if step < 15 else v + 0.15 * pull / np.linalg.norm(pull, axis=1, keepdims=True)


@pytest.mark.parametrize(("count", "dim"), SHAPES)
def test_margins_hold_in_the_worst_direction_found(count, dim):
    margins = np.asarray(tails_of(count, dim).margins())
    for seed in range(3):
        rng = np.random.default_rng(seed)
        z = rng.standard_normal((count, dim))
        for level, margin in zip(LEVELS, margins, strict=True):
            allowed = int(level * count)
            assert max((v @ z.T > margin).sum(1).max() for v in worst_directions(z, allowed + 1, rng)) <= allowed


@pytest.mark.parametrize(("count", "dim"), SHAPES)
@pytest.mark.parametrize("kept", [1.0, 0.9, 0.6])
def test_shift_bounds_the_worst_subset_found(count, dim, kept):
    rng = np.random.default_rng(0)
    z, size = rng.standard_normal((count, dim)), int(np.ceil(kept * count))
    worst = max(np.sort(v @ z.T)[:, -size:].mean(1).max() for v in worst_directions(z, size, rng))
    assert worst <= tails_of(count, dim).shift(np.float32(kept)) <= worst + 7 / np.sqrt(size) + 0.4 * worst


@pytest.mark.parametrize(("count", "dim", "degree"), [(300, 6, 2), (2000, 16, 2), (2000, 5, 3), (2000, 3, 4)])
def test_variance_margins_hold_for_the_worst_polynomial_found(count, dim, degree):
    rng = np.random.default_rng(0)
    features = np.asarray(hermite_features(rng.standard_normal((count, dim), np.float32), degree))
    margins = np.asarray(tails_of(count, dim).variance_margins(basis_size(dim, degree)))
    for level, margin in zip(LEVELS[:-1], margins, strict=False):
        allowed = int(level * count)
        assert (
            max((v @ features.T > margin).sum(1).max() for v in worst_directions(features, allowed + 1, rng)) <= allowed
        )


@pytest.mark.parametrize(("count", "dim"), [(100, 12), (1000, 1), (1000, 64), (200, 300)])
def test_two_sided_margins_are_smaller_and_hold_in_the_worst_direction_found(count, dim):
    rng, tails = np.random.default_rng(0), tails_of(count, dim)
    z = rng.standard_normal((count, dim))
    assert tails.linear[1, 1] < tails.linear[0, 1]
    for level, margin in list(zip(LEVELS, np.asarray(tails.margins(2)), strict=True))[1:]:
        allowed = int(2 * level * count)
        directions = worst_directions(np.concatenate([z, -z]), allowed + 1, rng)
        assert max((np.abs(v @ z.T) > margin).sum(1).max() for v in directions) <= allowed


def test_the_median_margin_allows_for_what_a_long_search_finds():
    """Gradient ascent on a smoothed count gets half of 8,192 rows 0.58 out in 512 columns. Sampling noise is 0.3."""
    assert tails_of(8192, 512).margins()[0] > 0.58


def test_margins_hold_for_uneven_weights():
    rng = np.random.default_rng(0)
    z, weight = rng.standard_normal((2000, 32)), np.float32(np.where(np.arange(2000) < 100, 0.009, 0.1 / 1900))
    for level, margin in zip(LEVELS, np.asarray(Tails.of(weight, 1.0, 32).margins()), strict=True):
        directions = worst_directions(z[:100], int(level * 100) + 1, rng)
        assert max(((v @ z.T > margin) @ weight).max() for v in directions) <= level


def test_the_linear_margin_matches_numerical_integration():
    """Gordon's bound, integrated with SciPy in float64 on fine grids, gives 0.78 and 2.42."""
    margins = np.asarray(tails_of(1002, 64).linear)[0, [LEVELS.index(0.5), LEVELS.index(0.1)]]
    assert np.all(margins >= [0.78, 2.42]) and np.all(margins <= [0.83, 2.52])


@pytest.mark.parametrize(("count", "dim", "flat"), [(1000, 1, 1), (1000, 64, 1), (300, 12, 0.1), (5000, 3, 1)])
def test_distance_margins_hold_about_centres_that_follow_the_rows(count, dim, flat):
    rng = np.random.default_rng(0)
    scales = np.where(np.arange(dim) == 0, 1, flat)
    z, others = (rng.standard_normal((rows, dim)) * scales for rows in (count, 50_000))
    typical = np.median(np.sum(others**2, axis=1))
    for level, margin in zip(LEVELS, np.asarray(tails_of(count, dim).distance_margins()), strict=True):
        *_, directions = worst_directions(z, int(level * count) + 1, rng)
        for length in (-300, -8, -3, -1, 0, 1, 2, 3, 5, 8, 300):
            distances = np.sqrt(np.sum((z - length * directions[:, None]) ** 2, axis=2) + LIFT**2)
            deviations = distances - np.sqrt(typical + length**2 + LIFT**2)
            assert max((deviations > margin).mean(1).max(), (deviations < -margin).mean(1).max()) <= level


def test_a_traced_count_finds_the_same_margins_in_the_table():
    weight = np.random.default_rng(0).uniform(0, 2 / 300, 300).astype(np.float32)
    traced = jax.jit(lambda weight: Tails.of(weight, 0.5, 8).linear)(weight)
    np.testing.assert_array_equal(traced, Tails.of(weight, 0.5, 8).linear)


def test_heavy_tailed_bounds_hold_for_student_t():
    rng = np.random.default_rng(0)
    z = rng.standard_normal((2000, 10)) / np.sqrt(rng.chisquare(3, (2000, 1)))
    tails = tails_of(2000, 10, heavy=True)
    core = z[np.linalg.norm(z, axis=1) <= tails.radius]
    assert len(core) >= 2000 * tails.core > 1600
    assert np.linalg.norm(core.mean(0)) <= tails.shift(tails.core)
    for level, margin in zip(LEVELS, np.asarray(tails.margins()), strict=True):
        allowed = int(level * 2000)
        assert max((v @ core.T > margin).sum(1).max() for v in worst_directions(core, allowed + 1, rng)) <= allowed
