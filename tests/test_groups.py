"""The search's building blocks, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import KEY, own_means
from scipy.special import softmax
from scipy.stats import multivariate_t

from jaxld.groups import members as members_module
from jaxld.groups.em import Shape, assign, refit
from jaxld.groups.field import Field
from jaxld.groups.pieces import Pieces
from jaxld.groups.search import drop_redundant
from jaxld.groups.valleys import join_across_ridges
from jaxld.mean.filter import is_plainly_round, spectral_filter

ROWS, DIM, SLOTS = 5000, 10, 128
SHAPE = Shape.usual(DIM)


def overlapping(count):
    """Rows, weights and pieces; and each piece's log density at each row and squared distance in variances."""
    rng = np.random.default_rng(count)
    centres, variances = 50 + 1.5 * rng.standard_normal((count, DIM)), rng.uniform(0.7, 1.5, count)
    masses, weight = rng.uniform(0.5, 1, count) / count, rng.uniform(0.5, 1.5, ROWS) / ROWS
    x = np.float32(centres[rng.integers(count, size=ROWS)] + rng.standard_normal((ROWS, DIM)))
    x[:10] += 100
    scaled = ((centres[:, None] - x) ** 2).sum(-1) / variances[:, None]
    density = [multivariate_t(c, v, SHAPE.freedom).logpdf(x) for c, v in zip(centres, variances, strict=True)]
    density = np.where(scaled <= SHAPE.reach, np.log(masses)[:, None] + density, -np.inf)
    pieces = Pieces.empty(SLOTS, DIM).put(jnp.arange(count), Pieces(centres, variances, masses))
    return x, weight, pieces, density, scaled


@pytest.mark.parametrize("count", [1, 32, 33, 70])
def test_assignment(count):
    x, _, pieces, density, scaled = overlapping(count)
    slot, distance = map(np.asarray, assign(pieces, x, SHAPE))
    reached = np.isfinite(density).any(0)
    assert np.all(slot[~reached] == SLOTS) and np.isinf(distance[~reached]).all() and not reached[:10].any()
    np.testing.assert_array_equal(slot[reached], density.argmax(0)[reached])
    np.testing.assert_allclose(
        distance[reached] ** 2 / pieces.variance[slot[reached]], scaled[slot[reached], reached], 1e-3
    )


@pytest.mark.parametrize("count", [1, 32, 33, 70])
def test_one_em_step(count):
    x, weight, pieces, density, scaled = overlapping(count)
    found, reached = jax.jit(refit)(pieces, x, weight, SHAPE)[:count], np.isfinite(density).any(0)
    owned = softmax(density[:, reached], axis=0) * weight[reached]
    pull, mass = owned / (SHAPE.freedom + scaled[:, reached]), owned.sum(1)
    centres = pull @ x[reached] / pull.sum(1, keepdims=True)
    variances = np.sum(pull * ((centres[:, None] - x[reached]) ** 2).mean(-1), axis=1) / pull.sum(1)
    np.testing.assert_allclose(found.mass, mass, rtol=1e-3)
    np.testing.assert_allclose(found.centre, centres, atol=1e-3)
    np.testing.assert_allclose(found.variance, variances / (1 - owned @ weight[reached] / mass**2), rtol=1e-3)


@pytest.mark.parametrize("slots", [8, 2**19])  # with the second, a label and a row number do not fit one integer
def test_members_of_pooled_labels(slots):
    rng = np.random.default_rng(0)
    label, weight = slots - 8 + rng.integers(9, size=ROWS), np.float32(rng.random(ROWS) > 0.1)
    owner = np.arange(slots)
    owner[-8:] = slots - 8 + np.array([5, 1, 5, 7, 1, 5, 6, 7])
    pooled = members_module._sort(label, weight, slots).pooled(jnp.asarray(owner))
    for group in range(slots - 8, slots):
        index, taken = pooled.take(jnp.asarray(group), ROWS)
        expected = np.flatnonzero((np.append(owner, slots)[label] == group) & (weight > 0))
        np.testing.assert_array_equal(np.sort(np.asarray(index)[np.asarray(taken) > 0]), expected)


def test_batches_keep_each_class_share_whatever_the_order_and_weights():
    rng, label = np.random.default_rng(0), np.arange(20_480) % 5  # a period that divides a batch's stretches
    weight = np.array([0, 1, 1, 3, 0.5])[label]
    weight[7] = 2000
    weight = np.float32(weight / weight.sum())
    field = Field.of(rng.standard_normal((len(label), DIM), np.float32), weight, 0.1, KEY)
    capped = np.minimum(weight, 0.1 / 32)
    np.testing.assert_allclose([field.weight, field.excess], [capped, weight - capped], atol=1e-7)
    for index, drawn in zip(*map(np.asarray, field.batches), strict=True):
        assert len(np.unique(index[drawn > 0])) == np.count_nonzero(drawn) > 1500
        np.testing.assert_allclose(np.bincount(label[index], drawn), np.bincount(label, capped), atol=0.04)
        np.testing.assert_allclose(drawn[index == 7].sum(), capped[7], rtol=0.1)


@pytest.mark.parametrize("junk", [0, 20, 200])
def test_the_quick_test_for_roundness_agrees_with_the_filter(junk):
    x, weight, centre = np.random.default_rng(0).standard_normal((2048, DIM), np.float32), np.ones(2048), np.zeros(DIM)
    x[:junk, 0] += 7
    filtered = jax.jit(spectral_filter, static_argnums=5)(x, weight, centre, 600, None, DIM, KEY)
    assert jax.jit(is_plainly_round, static_argnums=3)(x, weight, centre, DIM) == filtered.weight.all() == (junk == 0)


def test_only_a_piece_that_holds_no_group_of_its_own_is_dropped():
    means = np.float32(np.vstack([3.5 * np.eye(DIM), np.full(DIM, 0.35)]))  # the last is in the middle of the others
    noise = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    pieces = Pieces.empty(SLOTS, DIM).put(jnp.arange(11), Pieces(means, np.ones(11), np.full(11, 1 / 11)))
    for groups in (10, 11):
        field = Field.of(means[np.arange(ROWS) % groups] + noise, np.full(ROWS, 1 / ROWS, np.float32), 0.05, KEY)
        left = drop_redundant(field, pieces)
        np.testing.assert_array_equal(left.centre[: left.end], means[:groups])
        np.testing.assert_allclose(left.mass.sum(), 1, rtol=1e-5)


def test_junk_of_many_widths_does_not_swallow_the_class_at_its_centre():
    rng, real = np.random.default_rng(0), np.arange(2048) < 600
    x = np.float32(rng.standard_normal((2048, 64)) * np.where(real, 1, 2 * 4 ** rng.random(2048))[:, None])
    field = Field.of(x, np.full(2048, 1 / 2048, np.float32), 0.1, KEY)
    both = Pieces(own_means(x, np.int32(real)), np.array([x[~real].var(), 1]), np.bincount(real) / 2048)
    pieces = Pieces.empty(SLOTS, 64).put(jnp.arange(2), both)
    members = members_module._sort(np.int32(real), field.weight, SLOTS)
    assert join_across_ridges(field, pieces, members, np.inf).owner[:2].tolist() == [0, 1]
