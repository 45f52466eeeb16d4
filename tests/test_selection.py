"""Choosing a candidate with trusted rows, and the radius of the choice."""

import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, in_a_row

import jaxld


def by_hand(means, radii, sigmas, **more):
    ones = np.ones(len(means), np.float32)
    fields = np.float32(means), radii * ones, sigmas * ones, ones / len(means), ones > 0, sigmas * ones, 9 * ones
    return jaxld.Candidates(*fields, np.int32(0), **more)


def error_and_radius(result, trusted, **options):
    return np.linalg.norm(result.means[result.select(trusted)]), float(result.selected_radius(trusted, **options))


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize("count", [1, 3, 200])
def test_a_tight_clump_on_the_real_rows_cannot_steer_the_choice(count, sigma):
    rng = np.random.default_rng(0)
    x = in_a_row(rng, (200, 0, 1), (200, 0, 0.01), (1600, 50, 1))
    error, radius = error_and_radius(jaxld.list_decode(x, ALPHA, sigma=sigma, key=KEY), in_a_row(rng, (count, 0, 1)))
    assert error < 0.4 and error <= radius < 5


@pytest.mark.parametrize("bad", [-999, 1e30, np.nan])
def test_one_bad_cell_is_passed_over(bad):
    rows = in_a_row(np.random.default_rng(0), (10, 0, 1))
    rows[9, 0] = bad
    error, radius = error_and_radius(by_hand(np.outer([-100, -6, 0], np.eye(DIM)[0]), 1, 1), rows)
    assert error == 0 and radius > 0


def test_the_trusted_rows_spread_decides_between_candidates_at_one_place():
    result, rng = by_hand(np.zeros((3, DIM)), 1, np.float32([0.01, 1, 30])), np.random.default_rng(0)
    assert [result.select(in_a_row(rng, (5, 0, sigma))) for sigma in (0.01, 1, 30)] == [0, 1, 2]


@pytest.mark.parametrize("sigma", [1.0, None])
def test_the_radius_holds_among_random_junk(sigma):
    rng = np.random.default_rng(0)
    for _ in range(10):
        junk = [(300, rng.uniform(-6, 6), rng.choice([0.01, 0.5, 1, 2])) for _ in range(6)]
        result = jaxld.list_decode(in_a_row(rng, (200, 0, 1), *junk), ALPHA, sigma=sigma, key=KEY)
        error, radius = error_and_radius(result, in_a_row(rng, (3, 0, 1)))
        assert error <= radius < 20


@pytest.mark.parametrize(
    ("places", "radii", "sigma", "heavy"),
    [([0, 0.9, -1.7], 0.01, 1, False), ([0, 2, 40], 0.01, 1, True), ([3, -3, 9], 1e6, 1e6, False)],
    ids=["decoys within the noise", "heavy tails", "from the rows alone"],
)
def test_the_radius_fails_no_more_often_than_stated(places, radii, sigma, heavy):
    rng, result = np.random.default_rng(0), by_hand(np.float32(places)[:, None], radii, sigma, heavy_tails=heavy)
    rows = rng.standard_normal((4000, 4, 1))
    rows = np.float32(rows * (rng.random(rows.shape) < 0.01) * 10 if heavy else rows)
    chosen, bound = jax.vmap(lambda rows: (result.select(rows), result.selected_radius(rows, 0.02)))(rows)
    errors = np.abs(np.float32(places)[np.asarray(chosen)])
    assert errors.any() and np.mean(errors > bound) <= 0.02 and np.median(bound) < 20


@pytest.mark.parametrize("rows", [[], np.zeros((0, DIM)), np.full((3, DIM), np.nan)])
def test_no_usable_row_is_refused(rows):
    result = by_hand(np.eye(DIM), 1, 1)
    for method in (result.select, result.selected_radius):
        with pytest.raises(ValueError, match="trusted_rows"):
            method(rows)


def test_no_usable_row_inside_a_trace_certifies_nothing():
    result = by_hand(np.eye(DIM), 1, 1)
    assert jax.jit(lambda rows: result.selected_radius(rows))(np.full((3, DIM), np.nan)) == np.inf


@pytest.mark.parametrize("sigma", [1.0, None])
def test_trusted_rows_put_their_group_first_with_a_radius_that_holds(sigma):
    rng = np.random.default_rng(0)
    for _ in range(8):
        junk = [(300, rng.choice([-1, 1]) * rng.uniform(4, 9), rng.choice([0.01, 0.5, 1, 2])) for _ in range(6)]
        x = in_a_row(rng, (200, 0, 1), *junk)
        result = jaxld.list_decode(x, ALPHA, sigma=sigma, trusted=x[:5], key=KEY)  # they need not be fresh
        assert np.linalg.norm(result.means[0]) <= min(result.radii[0], 1) and result.radii[0] < 12


def test_trusted_rows_inside_a_long_class_get_their_nearest_rows():
    x = in_a_row(np.random.default_rng(0), (2000, 0, 1)) * np.float32([20] + [1] * 7)
    trusted = in_a_row(np.random.default_rng(1), (5, 20, 1))

    def mean_of_nearest(point):
        return x[np.argsort(np.linalg.norm(x - point, axis=1))[:200]].mean(0)

    result = jaxld.list_decode(x, ALPHA, trusted=trusted, key=KEY)
    corrected = 1.5 * trusted.mean(0) - 0.5 * mean_of_nearest(trusted.mean(0))
    np.testing.assert_allclose(result.means[0], mean_of_nearest(corrected), atol=0.05)
    assert 190 <= result.inliers(x)[0].sum() <= 210  # though the long class is the likelier for each of them


def test_trusted_rows_that_fit_no_group_are_reported_and_ignored():
    x = in_a_row(np.random.default_rng(0), (1200, 0, 1), (800, 20, 1))
    with pytest.warns(RuntimeWarning, match="fit no group"):
        result = jaxld.list_decode(x, ALPHA, trusted=x[:5] + 100, key=KEY)
    np.testing.assert_allclose(result.means[:2], [x[:1200].mean(0), x[1200:].mean(0)], atol=0.01)


def test_trusted_rows_are_read_like_other_rows():
    x = in_a_row(np.random.default_rng(0), (200, 0, 1), (1800, 20, 1))
    trusted = x[:5].copy()
    trusted[0, 0], trusted[1, 1] = np.nan, 20_000
    result = jaxld.list_decode({"a": x}, ALPHA, trusted={"a": trusted}, key=KEY)
    np.testing.assert_allclose(result.means["a"][0], x[:200].mean(0), atol=0.01)
    for options in ({"trusted": trusted[:1]}, {"trusted": x[:5, :3]}, {"trusted": x[:5], "polish": False}):
        with pytest.raises(ValueError, match="trusted"):
            jaxld.list_decode(x, ALPHA, key=KEY, **options)


def test_inliers_follow_a_classs_shape(tmp_path):
    rng, label = np.random.default_rng(0), np.arange(2000) % 4
    x = np.float32(rng.standard_normal((2000, DIM)) * np.r_[20, np.ones(7)] + np.outer(label, [15, 8, *[0] * 6]))
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    np.savez(tmp_path / "list", **result.to_dict())
    for each in (result, jaxld.Candidates(**np.load(tmp_path / "list.npz"))):
        assert np.mean(each.inliers(x)[each.select(x[label == 1][:200])] == (label == 1)) > 0.99


def test_a_column_in_a_large_unit_does_not_decide_the_choice():
    rng, label = np.random.default_rng(0), np.arange(2000) % 2
    x = np.float32((rng.standard_normal((2000, DIM)) + 10 * np.outer(label, np.eye(DIM)[1])) * np.r_[1e4, np.ones(7)])
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    chosen = [result.means[result.select(rows), 1] for rows in x[label == 1][:100].reshape(20, 5, DIM)]
    np.testing.assert_allclose(chosen, 10, atol=0.2)
