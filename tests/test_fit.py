"""The search's stages. Each test fails if its stage is taken out."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, gaps, in_a_row, mixture, own_means
from scipy.stats import multivariate_t
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

import jaxld
from jaxld._core.rows import read_rows
from jaxld._core.sample import take_sample
from jaxld._core.stage import with_standard_promotion
from jaxld.decode.proposals import propose
from jaxld.fit import search
from jaxld.fit.batch import take_batch
from jaxld.fit.cells import STRENGTHS, TAILS, fit_cells
from jaxld.fit.em import settle
from jaxld.fit.space import Space
from jaxld.fit.state import Fit

THIRDS = np.arange(ROWS) % 3


def labels(x, min_weight=ALPHA, **options):
    return np.asarray(jaxld.learn_mixture(np.float32(x), min_weight, key=KEY, **options).predict(np.float32(x)))


def assert_classes(x, truth, least=0.97, **options):
    """The real rows' labels agree with `truth`, in which junk is -1."""
    found = labels(x, **options)
    assert adjusted_rand_score(truth[truth >= 0], found[truth >= 0]) >= least and np.mean(found[truth >= 0] < 0) < 0.03
    return found


def left_out_by_hand(x, strength):
    """Each row's score from a fit to the others. Only the sphere's own size is fitted with the row left in."""
    (count, dim), scores = x.shape, []
    size = x.var(0, ddof=1).mean()
    for i in range(count):
        rest = np.delete(x, i, 0)
        scatter, freedom = np.cov(rest.T) * (count - 2), TAILS * dim
        if strength is None:
            shape = np.trace(scatter) / (dim * (count - 2)) * np.eye(dim)
        else:
            shape = (scatter + strength * size * np.eye(dim)) / (count - 2 + strength)
        scores.append(multivariate_t(rest.mean(0), shape * count / (count - 1), freedom).logpdf(x[i]))
    return np.log(count - 1) + np.array(scores)


@pytest.mark.parametrize(("shaped", "stretch"), [(False, 1), (True, 1), (True, 2), (True, 30)])
@with_standard_promotion
def test_the_objective_is_the_density_with_each_row_left_out(shaped, stretch):
    x = np.random.default_rng(0).standard_normal((256, DIM), np.float32)
    x[:, 0] = stretch * x[:, 0] + x[:, 1] * (stretch > 1)

    @jax.jit
    def scores(x):
        sample = take_sample(read_rows(x, None, 0.1), 0.1, None, 256, KEY, padded=True)
        batch = take_batch(sample, 0.1, None, 256, False, KEY)[0]
        space = Space.round(batch, jnp.ones(DIM))
        if shaped:
            space = space.with_shapes(batch, jnp.zeros((1, DIM)), jnp.zeros(256, int), jnp.zeros(1, int), KEY)
        scores = fit_cells(batch, space, (jnp.arange(256) < 60)[None] * 1.0, TAILS, False)[1]
        return scores[0, :60] - DIM * jnp.log(sample.frame.unit)

    options = [left_out_by_hand(x[:60].astype(float), s) for s in (DIM * np.array(STRENGTHS) if shaped else [None])]
    chosen = min(options, key=lambda option: np.abs(option - np.asarray(scores(x))).max())
    np.testing.assert_allclose(scores(x), chosen, atol=0.03)
    assert chosen.mean() > np.mean(options, axis=1).max() - 0.02  # the strength is picked at a typical row


@with_standard_promotion
def test_a_cell_is_refitted_when_it_swaps_a_row_and_not_otherwise():
    x, label = np.random.default_rng(0).standard_normal((256, DIM), np.float32), np.arange(256) // 8
    x[:, 0] += 30 * label
    sample = take_sample(read_rows(x, None, 0.01), 0.01, None, 256, KEY, padded=True)

    @jax.jit
    def centres_after(swapped):
        batch = take_batch(sample, 0.01, None, 256, False, KEY)[0]
        space = Space.round(batch, jnp.ones(DIM))
        fit = settle(batch, space, Fit.empty(space, jnp.ones(2), 256).relabelled(batch, label), 1, TAILS, True)
        fit = fit._replace(cells=fit.cells._replace(centres=jnp.zeros_like(fit.cells.centres)))  # a refit will show
        fit = fit._replace(scores=jnp.where(swapped == jnp.arange(256)[:, None], fit.total, -jnp.inf))
        return settle(batch, space, fit, 1, TAILS, True).cells.centres[:32] * sample.frame.unit

    swapped = np.r_[label[:240], 31, label[241:255], 30]  # counts and masses stay as they were
    np.testing.assert_allclose(centres_after(swapped)[30:], own_means(x, swapped)[30:], atol=1e-3)
    if jax.default_backend() == "cpu":  # an accelerator refits all of its slots at once
        assert not centres_after(label).any()


def test_shapes_keep_parallel_classes_apart():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, DIM)) * np.r_[15, np.ones(DIM - 1)] + 8 * np.outer(THIRDS, np.eye(DIM)[1])
    assert_classes(x @ np.linalg.qr(rng.standard_normal((DIM, DIM)))[0], THIRDS)  # turned, so that units cannot help


@pytest.mark.parametrize("seed", range(3))
def test_learned_units_undo_any_scaling_of_the_columns(seed):
    data = mixture(seed, junk=0.1)
    found = assert_classes(data.x * 10 ** np.random.default_rng(seed).uniform(-3, 3, DIM), data.labels)
    assert np.mean(found[data.labels < 0] < 0) > 0.9


def test_one_column_of_row_numbers_among_dozens_is_rescaled():
    x = np.random.default_rng(0).standard_normal((ROWS, 64)) + 7 * np.eye(64)[1 + THIRDS]
    assert_classes(np.c_[np.arange(ROWS), x[:, 1:]], THIRDS, min_weight=0.06)


def test_spherical_rows_get_no_shapes():
    fit = jaxld.learn_mixture(mixture(junk=0.1).x, ALPHA, key=KEY)
    assert not len(fit.shapes.basis) and np.all(fit.shapes.units == 1)


@pytest.mark.parametrize("kind", ["binary", "counts", "zeros beside amounts", "imputed rows", "bootstrap", "constant"])
def test_ties(kind):
    rng, half = np.random.default_rng(0), np.arange(ROWS) % 2
    noise = rng.standard_normal((ROWS, DIM))
    apart = noise + 10 * np.outer(half, np.eye(DIM)[0])
    drawn = rng.integers(400, size=ROWS)
    x, truth = {
        "binary": (rng.random((ROWS, DIM)) < np.where(half, 0.95, 0.05)[:, None], half),
        "counts": (rng.poisson(np.where(half, 6, 0.5)[:, None], (ROWS, DIM)), half),
        "zeros beside amounts": (half[:, None] * rng.gamma(6, 10, (ROWS, DIM)), half),
        "imputed rows": (np.where(np.arange(ROWS)[:, None] < 100, 0, apart), np.where(np.arange(ROWS) < 100, -1, half)),
        "bootstrap": (apart[drawn], half[drawn]),
        "constant": (np.where(np.arange(DIM) == 7, 20240100, apart), half),
    }[kind]
    assert assert_classes(x, truth, 0.93).max() == 1


@pytest.mark.parametrize("far", [0, 100])
def test_the_background_takes_flat_noise_even_beside_far_rows(far):
    rng = np.random.default_rng(0)
    x = np.c_[10.0 * THIRDS, np.zeros(ROWS)] + rng.standard_normal((ROWS, 2))
    x[:600] = rng.uniform(-20, 20, (600, 2)) + [10, 0]
    x[:far] *= 10
    found = assert_classes(x, np.where(np.arange(ROWS) < 600, -1, THIRDS), 0.95)
    assert found.max() == 2 and np.mean(found[:600] < 0) > 0.85


def test_a_valley_parts_two_classes_and_its_lack_joins_one():
    rng = np.random.default_rng(0)
    x = in_a_row(rng, (500, 0, 1), (500, 5, 1), (1000, 30, 1))
    x[1000:, 0] += rng.exponential(6, 1000)  # several cells, and no valley
    assert assert_classes(x, np.repeat([0, 1, 2], [500, 500, 1000]), 0.95).max() == 2


def test_a_tight_class_inside_a_wide_one():
    assert_classes(in_a_row(np.random.default_rng(0), (1000, 0, 1), (1000, 0, 6)), np.arange(ROWS) // 1000, 0.95)


def test_a_light_clump_is_kept_out_of_the_class_that_it_leans_on():
    x = in_a_row(np.random.default_rng(0), (1900, 0, 1), (100, 3, 0.2))
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    assert len(fit.weights) == 1 and gaps(x[:1900].mean(0), fit) < 0.02  # all the rows' mean is 0.15 off


def test_no_cell_is_left_amid_close_groups():
    rng, label = np.random.default_rng(0), np.arange(16_384) % 32
    x = np.float32(rng.standard_normal((len(label), 64)) + 5 / 2**0.5 * np.eye(64)[label])
    fit = jaxld.learn_mixture(x, 0.02, key=KEY)
    assert len(fit.weights) == 32 and gaps(own_means(x, label), fit).min(1).max() < 0.3


def test_a_required_count_joins_the_nearest_groups_even_if_none_touch():
    x = in_a_row(np.random.default_rng(0), (300, 0, 1), (700, 1e3, 1), (350, 1e4, 1), (650, 1.1e4, 1))
    assert_classes(x, np.arange(ROWS) // 1000, num_components=2)


@pytest.mark.parametrize("seed", range(3))
def test_a_tilted_gaussian_stays_whole(seed):
    rng = np.random.default_rng(seed)
    assert np.mean(labels(rng.standard_normal((ROWS, DIM)) @ rng.standard_normal((DIM, DIM))) == 0) > 0.998


@pytest.mark.parametrize("shape", ["long", "needle", "flat", "curved", "skewed"])
def test_chance_dips_among_many_small_groups_split_no_class(shape):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        z = rng.standard_normal((ROWS, DIM))
        x = {
            "long": z * np.r_[15, np.ones(DIM - 1)],
            "needle": z * np.r_[100, np.ones(DIM - 1)],
            "flat": np.c_[rng.uniform(0, 50, ROWS), z[:, 1:]],
            "curved": np.c_[4 * z[:, 0], z[:, 1] + 2 * z[:, 0] ** 2, z[:, 2:]],
            "skewed": rng.exponential(size=z.shape) * np.geomspace(1, 0.1, DIM),
        }[shape]
        turned = x @ np.linalg.qr(rng.standard_normal((DIM, DIM)))[0]
        assert np.mean(labels(turned, 0.02 if shape == "needle" else 0.05) == 0) > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_valley_is_found_along_a_curved_boundary(seed):
    """Each class is thin where the other is wide, so that they overlap along every straight line."""
    second = np.arange(ROWS)[:, None] % 2
    x = np.random.default_rng(seed).standard_normal((ROWS, DIM)) * np.where(second == (np.arange(DIM) < 4), 1, 0.3)
    x += 1.15 * second * (np.arange(DIM) % 4 == 0)
    x[:seed] = 5e11  # whose fourth power overflows
    assert_classes(x, second[:, 0], 0.9)


def test_a_required_count_still_sets_junk_aside():
    rng = np.random.default_rng(0)
    x = np.c_[10.0 * THIRDS, np.zeros(ROWS)] + rng.standard_normal((ROWS, 2))
    x[:600] = rng.uniform(-12, 12, (600, 2)) + [10, 0]
    far = np.linalg.norm(x[:, None] - [[0, 0], [10, 0], [20, 0]], axis=2).min(1) > 5  # the junk is far denser there
    assert np.all(labels(x, num_components=3)[far] < 0)


def test_a_required_count_parts_classes_that_no_valley_does():
    x, truth = load_iris(return_X_y=True)
    fits = (jaxld.learn_mixture(x, ALPHA, num_components=3, key=jax.random.key(seed)) for seed in range(9))
    assert np.quantile([adjusted_rand_score(truth, fit.predict(x)) for fit in fits], 0.25) > 0.85


def test_sigma_is_guessed_from_more_rows_than_the_batch_has():
    rng, label = np.random.default_rng(0), np.arange(16_384) % 16
    rows = read_rows(np.float32(rng.standard_normal((len(label), 64)) + 20 * np.eye(64)[label]), None, 0.05)
    sample = take_sample(rows, 0.05, None, len(label), KEY, padded=True)
    guesses = propose(sample, search(rows, sample, 0.05, KEY, listing=True), 0.05, False, KEY)[1]
    # So many rows could hide a variance of 1 + sqrt(64 / 1024), and the batch's quarter of them one of 1.5.
    assert 1 <= float(guesses[0] * sample.frame.unit) <= 1.25**0.5 + 0.02


def test_overlapping_means_are_not_pushed_apart():
    x = in_a_row(np.random.default_rng(0), (1000, 0, 1), (1000, 2.4, 1))
    fit = jaxld.learn_mixture(x, ALPHA, num_components=2, key=KEY)
    # Hard assignment would put them 2.62 apart, and shrink the spread along the gap to 0.85.
    np.testing.assert_allclose(np.ptp(fit.means[:, 0]), x[1000:, 0].mean() - x[:1000, 0].mean(), atol=0.08)
    np.testing.assert_allclose(fit.covariances()[:, 0, 0].mean(), 1, atol=0.08)


@pytest.mark.parametrize("seed", range(5))
def test_few_rows(seed):
    rng = np.random.default_rng(seed)
    assert not labels(rng.standard_normal((100, 2)), 0.05).any()
    assert np.count_nonzero(labels(rng.standard_normal((40, 2)))) <= 1
    assert_classes(rng.standard_normal((30, 2)) + 100 * (np.arange(30) % 2)[:, None], np.arange(30) % 2, 1)


def test_the_real_rows_among_hundreds_of_clumps():
    rng = np.random.default_rng(0)
    clumps = np.repeat(2 * rng.standard_normal((225, DIM)) + 2 * np.eye(DIM)[0], 8, 0)
    x = np.float32(np.r_[rng.standard_normal((200, DIM)), clumps + 0.01 * rng.standard_normal((1800, DIM))])
    assert gaps(x[:200].mean(0), jaxld.list_decode(x, ALPHA, sigma=1.0, key=KEY)).min() < 0.4


def test_touching_classes_are_listed_apart():
    x = np.float32(np.random.default_rng(0).random((ROWS, DIM)) < np.where(np.arange(ROWS) < 600, 0.2, 0.8)[:, None])
    assert gaps(np.full(DIM, 0.2), jaxld.list_decode(x, ALPHA, key=KEY)).min() < 0.2


def test_a_table_in_its_own_units_with_junk():
    x, truth = load_wine(return_X_y=True)
    junk = np.random.default_rng(0).uniform(
        x.min(0) - np.ptp(x, axis=0) / 2, x.max(0) + np.ptp(x, axis=0) / 2, (40, 13)
    )
    found = assert_classes(np.r_[x, junk], np.r_[truth, np.full(40, -1)], 0.85)
    assert np.all(found[-40:] < 0)


def test_images_without_the_count():
    assert_classes(*load_digits(return_X_y=True), 0.74, min_weight=0.048)  # told the count, k-means scores 0.67


def test_one_column_is_neither_split_at_chance_dips_nor_left_to_the_background():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        assert np.mean(labels(rng.standard_normal(ROWS), 0.05) == 0) > 0.99
        assert_classes(THIRDS.clip(0, 1) * rng.poisson(20, ROWS), THIRDS.clip(0, 1))


def test_slots_are_added_when_the_groups_outnumber_them(monkeypatch):
    monkeypatch.setattr(sys.modules["jaxld.fit.search"], "FEWEST_SLOTS", 32)
    monkeypatch.setattr(sys.modules["jaxld.fit.growth"], "MOST_BORN", 32)
    x = in_a_row(np.random.default_rng(0), *((50, 30 * j, 1) for j in range(40)))
    fit = jaxld.learn_mixture(x, 0.015, sigma=1.0, key=KEY)
    assert fit.ok and len(fit.weights) == 40 and gaps(own_means(x, np.arange(ROWS) // 50), fit).min(1).max() < 0.2
