import dataclasses

import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, corrupted, gaps, in_a_row, mixture, own_means, radius_holds
from hypothesis import given
from hypothesis import strategies as st

import jaxld
from jaxld import Status, datasets
from jaxld._core.stage import stage
from jaxld.decode.naive import naive_clustering
from jaxld.decode.radii import largest_bounds
from jaxld.decode.refund import Cleared, refund
from jaxld.decode.scales import guess_sigmas, neighbour_distances
from jaxld.decode.walk import Forest, Problem, run_compiled, run_worklist
from jaxld.multifilter import Leaf, Node, Outcome, Stage, Tails, Verdict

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
    assert gaps(np.zeros(DIM), jaxld.list_decode(x, ALPHA, key=KEY)).min() < 0.8


def test_one_clean_gaussian_gives_one_candidate():
    data = corrupted("fog", alpha=1.0)
    result = jaxld.list_decode(data.x, ALPHA, sigma=1.0, key=KEY)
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


def test_the_ball_filters_charge_is_paid_back_once_its_rows_are_out_of_reach():
    x = in_a_row(np.random.default_rng(0), (400, 0, 1), (1600, 0, 30))
    x[400:500] = 9 * np.eye(DIM)[0]
    tails, keep = Tails.of(WEIGHT[:2000], 0.2, DIM), np.arange(2000) < 400
    node = dataclasses.replace(Node.root(keep, 1.0, tails, DIM), kept=np.float32(0.7))
    for radius, expected in ((0.5, 1), (3, 0.75), (100, 0.7)):  # the clump is within reach of the second ball
        leaf = dataclasses.replace(Leaf.blank(x), radius=np.float32(radius))
        outcome = Outcome(np.int32(Verdict.SPLIT), np.int32(Stage.BASIC), (node, node), leaf)
        paid = stage()(refund)(x, WEIGHT[:2000], tails, node, outcome, Cleared(~keep, np.float32(0.3)))[0]
        np.testing.assert_allclose([child.kept for child in paid.children], expected, atol=0.01)


def test_one_row_shows_no_spread():
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    with pytest.warns(RuntimeWarning, match="few rows"):
        result = jaxld.list_decode(x, ALPHA, sample_weight=np.arange(ROWS) < 10, key=KEY)
    assert result.status is Status.TOO_FEW_ROWS and np.isinf(result.radii).all()


def test_a_candidate_that_is_ruled_out_claims_nothing():
    x = in_a_row(np.random.default_rng(0), (800, 0, 1), (160, 30, 1), (1040, 0, 1e3))
    result = jaxld.list_decode(x, ALPHA, sigma=1.0, key=KEY)
    assert result.ok and np.isfinite(result.radii).tolist() == [True, False]


def row_of_groups(guesses):
    x = np.random.default_rng(0).standard_normal((2048, DIM), np.float32)
    x[:, 0] += 10 * (np.arange(2048) % 8)
    tails = Tails.of(WEIGHT, ALPHA, DIM)
    roots = naive_clustering(x, WEIGHT, np.float32(guesses), tails, KEY, capacity=64, batch_size=2048)
    return Problem(x, WEIGHT, roots, tails, KEY)


def test_both_drivers_stop_early_alike_and_keep_the_guarantee():
    problem = row_of_groups([1, np.inf, np.inf])
    listed, compiled = run_worklist(problem, 1, 3, 2, 1.0, int)[0], run_compiled(problem, 1, 3, 2)
    assert not listed.complete and not compiled.complete and listed.count == compiled.count <= 3
    np.testing.assert_allclose(listed.leaves.mean, compiled.leaves.mean, atol=1e-3)
    assert np.any(listed.real & (np.linalg.norm(listed.leaves.mean, axis=1) <= listed.leaves.radius))


def test_guesses_that_are_stepped_together_each_find_every_group():
    steps, places = [], 10 * np.arange(8)
    forest, tree = run_worklist(row_of_groups([1, 1.3, 100]), 1, 64, 3, 1.0, steps.append)
    assert forest.complete and sum(steps) == len(tree)
    assert steps[0] == 9  # three at a time, past the stride of eight
    assert np.all(np.diff(tree.sigma) >= 0) and np.all(tree.parent < np.arange(len(tree)))  # one tree after another
    for sigma, expected in ((1, places), (1.3, places), (100, [35])):
        leaves = np.asarray(forest.real & np.isclose(forest.leaves.sigma, sigma))
        np.testing.assert_allclose(np.sort(np.asarray(forest.leaves.mean)[leaves, 0]), expected, atol=0.3)


def test_naive_clustering_keeps_each_group_whole_at_each_scale():
    x = np.random.default_rng(0).standard_normal((2048, DIM), np.float32)
    x[:500] += 1000
    x[1000:] *= 1e5
    roots = naive_clustering(
        x, WEIGHT, np.float32([1, 300, np.inf]), Tails.of(WEIGHT, ALPHA, DIM), KEY, capacity=64, batch_size=2048
    )
    found = {
        (int(roots.guess[i]), *np.flatnonzero(roots.islands[roots.guess[i]] == roots.island[i]))
        for i in range(roots.count)
    }
    assert found == {(0, *range(500)), (0, *range(500, 1000)), (1, *range(1000))}


@given(st.integers(0, 2**16))
def test_radii_cover_every_point_of_a_leaf_for_any_list(seed):
    rng = np.random.default_rng(seed)
    means, axes = rng.normal(0, 4, (6, 3)), np.linalg.qr(rng.standard_normal((3, 2)))[0].T
    spans, widths = np.sort(rng.uniform(0, 6, (2, 2)) * [-1, 1]), rng.uniform(1, 5, 2)
    leaf = dataclasses.replace(
        Leaf.blank(np.zeros((8, 3))), radius=5.0, axes=axes, spans=spans, widths=widths, sigma=1.0
    )
    forest = Forest(jax.tree.map(lambda field: np.asarray(field)[None], leaf), 1, True, np.inf)
    radii = np.asarray(stage()(largest_bounds)(means, np.ones(6), np.ones(6, bool), forest))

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


def test_sigma_guesses_serve_every_spread():
    guesses = guess_sigmas(np.float32([1, 1.2, 5, np.inf]), np.float32([1.1, 40, np.inf, np.inf]))
    np.testing.assert_allclose(guesses[np.isfinite(guesses)], [1.2, 5, 40])
