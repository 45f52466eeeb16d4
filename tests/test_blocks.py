"""Passes over rows in blocks, and the statistics built on them, against NumPy in float64."""

import jax
import numpy as np
import pytest
from common import KEY
from scipy.stats import kstest

from jaxld._core.blocks import map_rows, sum_by_label, sum_rows
from jaxld._core.linalg import Anchored, lanczos, squared_distances
from jaxld._core.noise import choose_rows, hashed_uniform
from jaxld._core.stage import stage
from jaxld._core.stats import covariance


@pytest.mark.parametrize("rows", [1, 64, 65, 256, 1001])
def test_every_row_counts_once_and_keeps_its_place(rows):
    rng, width = np.random.default_rng(rows), 2**13  # blocks of 64 rows on CPU
    x, weight = rng.standard_normal((rows, 3), np.float32), rng.random(rows, np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: map_rows(lambda x: 2 * x.T, x, width=width))(x), 2 * x.T)
    total, gradient = jax.jit(jax.value_and_grad(lambda x: sum_rows(lambda w, x: w @ x[:, 0], weight, x, width=width)))(
        x
    )
    np.testing.assert_allclose(total, weight.astype(float) @ x[:, 0], atol=1e-4)
    np.testing.assert_allclose(gradient, weight[:, None] * [1, 0, 0])


def test_covariance_far_from_the_origin():
    rng = np.random.default_rng(0)
    x, weight = np.float32(1e4 + rng.standard_normal((20_001, 40)) * np.arange(1, 41) / 10), rng.random(20_001)
    shift, matrix = stage()(covariance)(x, weight / weight.sum(), x[0])
    np.testing.assert_allclose(x[0] + np.asarray(shift, float), np.average(x.astype(float), 0, weight), atol=1e-4)
    np.testing.assert_allclose(matrix, np.cov(x.T, aweights=weight, bias=True), atol=1e-3)


@pytest.mark.parametrize("told", [True, False])
def test_distances_within_tight_groups_far_from_the_pivot(told):
    rng = np.random.default_rng(0)
    places = np.array([0, 1, 30, 1e3, 1e5])[:, None] * rng.standard_normal((5, 8))
    x = np.float32(np.repeat(places, 50, 0) + rng.standard_normal((250, 8)))
    found = stage()(squared_distances)(x[::50], Anchored.at(x[0], x), np.full(5, 8.0) if told else None)
    np.testing.assert_allclose(found, ((x[::50, None].astype(float) - x) ** 2).sum(-1), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("accelerator", [False, True])
def test_sums_over_more_rows_than_float32_can_count(accelerator, request):
    if accelerator:
        request.getfixturevalue("as_on_an_accelerator")
    rows = 2**25

    @jax.jit
    def sums(weight, x):
        label = (x[:, 0] > 0).astype(int)
        blocked = sum_rows(
            lambda weight, x, label: (sum_by_label(weight, label, 2)[1], weight @ x[:, 0]), weight, x, label
        )
        return *blocked, sum_by_label(weight, label, 2)[1], weight.sum()

    np.testing.assert_allclose(
        sums(np.full(rows, 0.7 / rows, np.float32), np.ones((rows, 1), np.float32)), 0.7, rtol=3e-4
    )


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("rows", [100, 20_001])
def test_sums_by_label_on_either_path(accelerator, rows, request):
    if accelerator:
        request.getfixturevalue("as_on_an_accelerator")
    rng = np.random.default_rng(0)
    terms, label = rng.random((rows, 2, 3), np.float32), rng.integers(-1, 7, rows)
    expected = [terms[label == j].sum(0, dtype=float) for j in range(5)]
    np.testing.assert_allclose(stage()(lambda a, b: sum_by_label(a, b, 5))(terms, label), expected, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_lanczos_finds_the_top_eigenvalue_where_squares_leave_float32s_range(scale):
    diagonal = np.float32(scale * np.linspace(0.1, 1, 20))
    values, _ = stage()(lambda diagonal: lanczos(lambda vector: diagonal * vector, 20, 1, 20, KEY))(diagonal)
    np.testing.assert_allclose(values, [scale], rtol=1e-3)


def test_noise_is_uniform_and_unrelated_between_places_streams_and_keys():
    draw = stage()(lambda key, stream: hashed_uniform(key, (5000, 2), stream))
    columns = np.hstack([draw(key, stream) for key in (KEY, jax.random.key(1)) for stream in (0, 1)])
    assert kstest(columns.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(columns.T) - np.eye(8)).max() < 0.05


def test_rows_are_chosen_in_proportion_to_weight():
    weight = np.float32([0, 1, 0, 3, 6, 0])
    counts = np.bincount(stage()(lambda weight: choose_rows(weight, 10_000, KEY))(weight), minlength=6)
    np.testing.assert_allclose(counts, 1000 * weight, rtol=0.1)
