"""The thresholds, against directions and subsets chosen from the inliers to do the most harm."""

import numpy as np
import pytest

from jaxld.multifilter import Tails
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
