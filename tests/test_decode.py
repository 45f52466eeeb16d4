import dataclasses

import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, corrupted, gaps, in_a_row, mixture, own_means, radius_holds
from hypothesis import given
from hypothesis import strategies as st

import jaxld
from jaxld import Status, datasets
from jaxld._core.rows import read_rows
from jaxld._core.sample import take_sample
from jaxld._core.stage import stage
from jaxld.decode import forest as forest_module
from jaxld.decode.guesses import guess_sigmas
from jaxld.decode.naive import naive_clustering
from jaxld.decode.radii import bounds_from_leaves
from jaxld.decode.tree import Tree
from jaxld.decode.worklist import Forest, Limits, Problem, run_in_jax, run_in_python
from jaxld.mixture.subspace import neighbour_distances
from jaxld.multifilter import Leaf, Tails, Verdict

LEAF_BOUNDS = stage()(bounds_from_leaves)
WEIGHT = np.full(2048, 1 / 2048, np.float32)


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize("attack", ["decoys", "far_junk", "fog", "spikes", "crumbs", "line"])
def test_one_candidate_is_as_good_as_the_oracle(attack, sigma):
    data = corrupted(attack)
    result = jaxld.list_decode(data.x, ALPHA, sigma=sigma, key=KEY)
    assert result.ok and result.status is Status.OK
    assert gaps(data.x[data.is_inlier].mean(0), result).min() <= (1.5 if attack == "line" else 0.3)
    assert radius_holds(data.mean, result)
    assert len(result.valid) <= (1.5 if sigma else 3) / ALPHA and result.valid.all()
    assert np.all(np.diff(result.support) <= 0)


@pytest.mark.parametrize("scales", [[10] + [1] * 7, [8, 8] + [1] * 6, [2] * 8], ids=["long", "flat", "wider"])
def test_a_gaussian_inside_a_larger_class_is_found_without_sigma(scales):
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[200:] = (x[200:] + 1.5 * np.eye(DIM)[0]) * scales
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    assert result.ok and gaps(np.zeros(DIM), result).min() < 0.6 and len(result.valid) <= 3 / ALPHA


def test_a_gaussian_inside_a_shell_is_found_without_sigma():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[200:] = 5.8 * x[200:] / np.linalg.norm(x[200:], axis=1, keepdims=True) + 2 * np.eye(DIM)[0]
    assert gaps(x[:200].mean(0), jaxld.list_decode(x, ALPHA, key=KEY)).min() < 0.6


def test_a_gaussian_that_the_search_leaves_among_heavy_tailed_junk_is_found():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = np.r_[rng.normal(size=(100, 6)), 3 * rng.standard_cauchy((900, 6)) + 2]
        assert gaps(np.zeros(6), jaxld.list_decode(x, ALPHA, key=jax.random.key(seed))).min() < 1


def test_clumps_of_junk_that_lie_together_by_chance_are_no_hidden_sphere():
    for rng in map(np.random.default_rng, range(4)):
        x = rng.normal(size=(1000, 24))
        x[100:] += np.repeat(10 * rng.normal(size=(60, 24)), 15, axis=0)
        result = jaxld.list_decode(x, ALPHA, key=KEY)
        assert len(result.valid) <= 3 and gaps(x[:100].mean(0), result).min() < 0.1


def test_constant_columns_and_padding_do_not_hide_a_gaussian():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    x[200:] = 2 * x[200:] + 3 * np.eye(DIM)[0]
    x[:, -1] = 5
    assert gaps(x[:200].mean(0), jaxld.list_decode(x, ALPHA, key=KEY)).min() < 0.6


@pytest.mark.parametrize("sigma", [1.0, None])
def test_one_clean_gaussian_gives_one_candidate(sigma):
    data = corrupted("fog", alpha=1.0)
    result = jaxld.list_decode(data.x, ALPHA, sigma=sigma, key=KEY)
    np.testing.assert_allclose(result.means, data.x.mean(0, keepdims=True), atol=0.01)


@given(st.integers(0, 2**16), st.integers(1, 25), st.sampled_from([0, 0.5, 1, 2]), st.booleans())
def test_radius_holds_under_random_junk(seed, groups, width, flat):
    rng = np.random.default_rng(seed)
    good = rng.standard_normal((200, DIM)) * rng.uniform(not flat, 1, DIM)
    centres = rng.standard_normal((groups, DIM)) * np.exp(rng.uniform(-1, 2.5, (groups, 1)))
    junk = centres[rng.integers(groups, size=ROWS - 200)] + width * rng.standard_normal((ROWS - 200, DIM))
    result = jaxld.list_decode(np.concatenate([good, junk]).astype(np.float32), ALPHA, sigma=1.0, key=KEY)
    assert result.ok and radius_holds(np.zeros(DIM), result) and len(result.valid) <= 2 / ALPHA
    assert result.radii[gaps(np.zeros(DIM), result).argmin()] <= 4 / np.sqrt(ALPHA)


@pytest.mark.parametrize("distance", [2, 3, 4, 5, 6, 8])
def test_radius_holds_when_junk_lines_up_with_the_inliers_own_widest_directions(distance):
    rng = np.random.default_rng(distance)
    good = rng.standard_normal((200, DIM))
    axes = np.linalg.eigh(good.T @ good)[1].T[-3:]
    junk = np.repeat(distance * np.concatenate([axes, -axes]), 300, 0) + 0.2 * rng.standard_normal((1800, DIM))
    result = jaxld.list_decode(np.concatenate([good, junk]).astype(np.float32), ALPHA, sigma=1.0, key=KEY)
    assert radius_holds(np.zeros(DIM), result)


@pytest.mark.parametrize("seed", [113, 217])  # on these, only cuts that cost many inliers narrow the root
def test_costly_cuts_are_taken_where_the_radius_would_be_poor(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((ROWS, DIM))
    centres = rng.standard_normal((19, DIM)) * np.exp(rng.uniform(-1, 2.3, (19, 1)))
    x[100:] = 2 * x[100:] + np.repeat(centres, 100, 0)
    result = jaxld.list_decode(np.float32(x), 0.05, sigma=1.0, key=KEY)
    assert radius_holds(np.zeros(DIM), result) and result.radii[gaps(np.zeros(DIM), result).argmin()] < 3 / 0.05**0.5


@pytest.mark.parametrize("separation", [7, 10])
def test_groups_with_about_as_many_rows_as_columns(separation):
    data = datasets.spherical_mixture(KEY, ROWS, 300, 6, separation, junk=0.1)
    result = jaxld.list_decode(data.x, ALPHA, sigma=1.0, key=KEY)
    assert gaps(own_means(data.x, data.labels), result).min(1).max() < 0.3 and radius_holds(data.model.means, result)


@pytest.mark.parametrize("seed", range(3))
def test_a_group_whose_rows_are_nearer_to_junk_than_to_each_other(seed):
    data = datasets.corrupted_gaussian(jax.random.key(seed), 8000, 128, 0.02, "spikes")
    result = jaxld.list_decode(data.x, 0.02, sigma=1.0, key=KEY)
    assert gaps(data.x[data.is_inlier].mean(0), result).min() < 0.3


def test_an_elongated_group_is_found_without_sigma():
    data = corrupted("far_junk")
    x = data.x.copy()
    x[data.is_inlier] = data.mean + 60 + (x[data.is_inlier] - data.mean) * [4, 1, 1, 1, 0.3, 0.3, 0.3, 0.3]
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    distances = gaps(x[data.is_inlier].mean(0), result)
    assert distances.min() < 1 and 3 < result.sigmas[distances.argmin()] < 7


def test_heavy_tailed_inliers():
    data, rng = corrupted("far_junk"), np.random.default_rng(0)
    x = data.x.copy()
    x[data.is_inlier] = data.mean + rng.standard_normal((200, DIM)) * np.sqrt(2 / rng.chisquare(4, (200, 1)))
    result = jaxld.list_decode(x, ALPHA, sigma=1.0, tails="heavy", key=KEY)
    assert result.ok and gaps(data.mean, result).min() < 0.5 and radius_holds(data.mean, result)


def test_the_tree_can_be_inspected(capsys):
    result = jaxld.list_decode(100 * mixture().x, ALPHA, sigma=100.0, key=KEY, progress=True)
    tree = result.tree
    children = np.bincount(tree.parent[tree.parent >= 0], minlength=len(tree))
    np.testing.assert_array_equal(
        children, np.select([tree.verdict == Verdict.SPLIT, tree.verdict == Verdict.FILTER], [2, 1])
    )
    assert (tree.verdict == Verdict.YES).sum() >= 3 and np.allclose(tree.sigma, 100)
    assert "split (basic)" in str(tree) and "status=OK" in repr(result)
    assert f"{len(tree)} subsets" in capsys.readouterr().err


def test_scores_inliers_and_select():
    data = mixture(junk=0.1)
    result = jaxld.list_decode(data.x, ALPHA, sigma=1.0, key=KEY)
    inliers, scores = np.asarray(result.inliers(data.x)), np.asarray(result.scores(data.x))
    assert inliers.sum(0).max() == 1 and inliers[:, data.labels < 0].any(0).mean() < 0.1
    for j, mean in enumerate(own_means(data.x, data.labels)):
        rows = data.x[data.labels == j]
        i = gaps(mean, result).argmin()
        assert result.select(rows[:3]) == result.select(rows[0]) == i
        assert (inliers[i] != (data.labels == j)).mean() < 0.01
        spread = float(result.spreads[i])
        expected = -np.sum((rows - np.asarray(result.means[i])) ** 2, 1) / (2 * spread**2) - DIM / 2 * np.log(
            2 * np.pi * spread**2
        )
        np.testing.assert_allclose(scores[i, data.labels == j], expected, rtol=1e-4)


def test_no_group_is_reported():
    with pytest.warns(RuntimeWarning, match="raise sigma"):
        result = jaxld.list_decode(mixture().x, ALPHA, sigma=0.01, key=KEY)
    assert not result.ok and result.status is Status.NO_GROUP
    assert result.inliers(mixture().x).shape == (0, ROWS)


@pytest.mark.parametrize("distance", [2, 3, 4])
def test_without_sigma_some_finite_ball_holds_the_mean(distance):
    x = in_a_row(np.random.default_rng(distance), (200, 0, 1), (1580, distance, 1), (220, -0.6 * distance, 0.01))
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    assert result.ok and np.any((gaps(np.zeros(DIM), result)[0] <= result.radii) & (result.radii < 10))


def test_tight_groups_amid_the_real_rows_do_not_hide_their_scale():
    rng = np.random.default_rng(0)
    x = in_a_row(rng, (200, 0, 1), (900, 1.2, 0.01), (900, -1.2, 0.01))
    x[:200] *= rng.uniform(0, 1, DIM) ** (np.arange(DIM) > 0)
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    assert result.sigmas.max() > 0.7 and np.any((gaps(np.zeros(DIM), result)[0] <= result.radii) & (result.radii < 10))


@pytest.mark.parametrize("distance", [2, 4, 8])
def test_without_sigma_the_nearest_of_the_candidates_that_are_wide_enough_holds_the_mean(distance):
    x = in_a_row(np.random.default_rng(distance), (200, 0, 1), (900, distance, 2), (900, -0.3, 0.01))
    result = jaxld.list_decode(x, ALPHA, key=KEY)
    distances = np.where(result.sigmas >= 1, gaps(np.zeros(DIM), result)[0], np.inf)
    assert distances.min() <= result.radii[distances.argmin()] < 12


@pytest.mark.parametrize("size", [None, 8])
def test_a_tree_that_runs_out_of_room_says_so_and_its_radii_hold(size, monkeypatch):
    monkeypatch.setattr(forest_module, "MOST_LEAVES", 4)
    x = in_a_row(np.random.default_rng(0), *((250, 10 * j, 1) for j in range(8)))
    with pytest.warns(RuntimeWarning, match="out of steps"):
        result = jaxld.list_decode(x, ALPHA, sigma=1.0, polish=False, size=size, key=KEY)
    assert result.status is Status.OUT_OF_STEPS and radius_holds(np.outer(10 * np.arange(8), np.eye(DIM)[0]), result)


@pytest.mark.parametrize(("share", "status"), [(0.04, Status.OK), (0.06, Status.MISSING_VALUES)])
@pytest.mark.filterwarnings("ignore:MISSING_VALUES")
def test_many_rows_with_a_missing_value_are_reported(share, status):
    x = mixture().x.copy()
    x[: int(share * ROWS), 3], x[-400:] = np.nan, np.nan  # a row that is all NaN is plain junk
    assert jaxld.list_decode(x, ALPHA, sigma=1.0, key=KEY).status is status


def test_one_row_shows_no_spread():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    with pytest.warns(RuntimeWarning, match="few rows"):
        result = jaxld.list_decode(x, ALPHA, sample_weight=np.arange(ROWS) < 10, key=KEY)
    assert result.status is Status.TOO_FEW_ROWS and np.isinf(result.radii).all()


def test_a_candidate_that_is_ruled_out_claims_nothing():
    x = in_a_row(np.random.default_rng(0), (800, 0, 1), (160, 30, 1), (1040, 0, 1e3))
    result = jaxld.list_decode(x, ALPHA, sigma=1.0, key=KEY)
    assert result.ok and np.isfinite(result.radii).tolist() == [True, False]


def row_of_groups(guesses, capacity, rows=2048):
    x = np.random.default_rng(0).standard_normal((rows, DIM), np.float32)
    x[:, 0] += 10 * (np.arange(rows) % 8)
    weight = np.full(rows, 1 / rows, np.float32)
    problem = Problem(x, weight, Tails.of(weight, ALPHA, DIM), KEY)
    return problem, *naive_clustering(problem, np.float32(guesses), capacity, 2048)


def test_both_drivers_stop_early_alike_and_keep_the_guarantee():
    start, limits = row_of_groups([1], 4), Limits(degree=1, capacity=4, batch=4)
    listed, compiled = run_in_python(*start, limits, int)[0], run_in_jax(*start, limits)
    assert not listed.complete and not compiled.complete and listed.count == compiled.count <= 4
    np.testing.assert_allclose(listed.leaves.mean[: listed.count], compiled.leaves.mean[: listed.count], atol=1e-3)
    assert np.any(listed.real & (np.linalg.norm(listed.leaves.mean, axis=1) <= listed.leaves.radius))


@pytest.mark.parametrize("rows", [2048, 16_384], ids=["in place", "on copies"])
def test_guesses_that_are_stepped_together_each_find_every_group(rows):
    steps, places = [], 10 * np.arange(8)
    forest, records = run_in_python(*row_of_groups([1, 1.3, 100], 64, rows), Limits(1, 64, 4), steps.append)
    tree = Tree.of(records)
    assert forest.complete and sum(steps) == len(tree) and steps[:2] == [3, 4]
    assert np.all(np.diff(tree.sigma) >= 0) and np.all(tree.parent < np.arange(len(tree)))  # one tree after another
    for sigma, expected in ((1, places), (1.3, places), (100, [35])):
        leaves = np.asarray(forest.real & np.isclose(forest.leaves.sigma, sigma))
        np.testing.assert_allclose(np.sort(np.asarray(forest.leaves.mean)[leaves, 0]), expected, atol=0.3)


def test_naive_clustering_keeps_each_group_whole_at_each_scale():
    x = np.random.default_rng(0).standard_normal((2048, DIM), np.float32)
    x[:500] += 1000
    x[1000:] *= 1e5
    problem = Problem(x, WEIGHT, Tails.of(WEIGHT, ALPHA, DIM), KEY)
    roots, count = jax.device_get(naive_clustering(problem, np.float32([1, 300, np.inf]), 64, 2048))
    found = {(roots.sigma[i], *np.flatnonzero(np.unpackbits(roots.keep[i]))) for i in range(count)}
    assert found == {(1, *range(500)), (1, *range(500, 1000)), (300, *range(1000))}


@given(st.integers(0, 2**16))
def test_radii_cover_every_point_of_a_leaf_for_any_list(seed):
    rng = np.random.default_rng(seed)
    means, axes = rng.normal(0, 4, (6, 3)), np.linalg.qr(rng.standard_normal((3, 2)))[0].T
    spans, widths = np.sort(rng.uniform(0, 6, (2, 2)) * [-1, 1]), rng.uniform(1, 5, 2)
    leaf = dataclasses.replace(
        Leaf.blank(np.zeros((8, 3))), radius=5.0, axes=axes, spans=spans, widths=widths, sigma=1.0
    )
    forest = Forest(jax.tree.map(lambda field: np.asarray(field)[None], leaf), 1, True)
    radii = np.asarray(LEAF_BOUNDS(forest, means, np.ones(6), np.ones(6, bool)))

    points = rng.uniform(-5, 5, (20_000, 3))
    along, norms = points @ axes.T, np.linalg.norm(points, axis=1, keepdims=True)
    inside = (along >= spans[:, 0]) & (along <= spans[:, 1]) & (norms**2 - along**2 <= widths**2) & (norms <= 5)
    distances = np.linalg.norm(points[inside.all(1), None] - means, axis=-1)
    assert np.all(distances.min(1) <= radii[distances.argmin(1)])
    assert radii.max() <= 5.5 + np.linalg.norm(means, axis=1).min()


def test_neighbour_distances_match_a_sort_even_far_from_the_origin():
    x = np.random.default_rng(0).standard_normal((2048, DIM), np.float32)
    x[1::2] += 1e5
    expected = np.sort(np.linalg.norm(x[:40, None].astype(float) - x, axis=-1))[:, 99]
    np.testing.assert_allclose(
        stage()(neighbour_distances)(x[:40], x, WEIGHT, np.float32(99.5 / 2048)), expected, rtol=2e-3
    )


def guesses_for(x, known=None):
    sample = take_sample(read_rows(x, None, ALPHA)[0], ALPHA, None, ROWS, KEY)
    unit = np.float32(sample.frame.unit)
    guesses = unit * np.asarray(guess_sigmas(sample, ALPHA, KEY, None if known is None else np.float32(known) / unit))
    return guesses[np.isfinite(guesses)]


def test_pair_distances_give_a_guess_just_above_each_groups_sigma_and_none_for_the_gaps():
    guesses = guesses_for(in_a_row(np.random.default_rng(0), (200, 0, 0.03), (200, 1e3, 1), (1600, -1e3, 7)))
    assert all(np.any((sigma <= guesses) & (guesses <= 1.5 * sigma)) for sigma in (0.03, 1, 7)) and guesses.max() < 15


def test_known_spreads_are_covered_too():
    guesses = guesses_for(in_a_row(np.random.default_rng(0), (ROWS, 0, 0.01)), [1, 1.2, 5, np.inf])
    np.testing.assert_allclose(guesses[guesses > 0.1], [1.2, 5])
