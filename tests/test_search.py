"""The search's stages. Each test fails if its stage is taken out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, gaps, in_a_row, known_limit, mixture, own_means
from scipy.stats import multivariate_normal, multivariate_t
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

import jaxld
from jaxld._core.linalg import Anchored
from jaxld._core.stage import stage
from jaxld.search.background import Background
from jaxld.search.gaussians import FREEDOM, fit_gaussians
from jaxld.search.space import Projection, Space
from jaxld.search.spheres import fit_spheres

THIRDS = np.arange(ROWS) % 3


def labels(x, min_weight=ALPHA, **options):
    return np.asarray(jaxld.learn_mixture(np.float32(x), min_weight, key=KEY, **options).predict(np.float32(x)))


def assert_classes(x, truth, least=0.97, **options):
    """The real rows' labels agree with `truth`, in which junk is -1."""
    found = labels(x, **options)
    assert adjusted_rand_score(truth[truth >= 0], found[truth >= 0]) >= least and np.mean(found[truth >= 0] < 0) < 0.03
    return found


def test_a_row_is_scored_by_its_sphere_as_a_new_row_would_be():
    """So the score with the row left in its sphere must equal that with its evidence set to zero."""
    x, label = np.random.default_rng(0).standard_normal((40, DIM), np.float32), np.arange(40) % 2

    @stage()
    def scores(evidence, label):
        rows, dim = Anchored.at(jnp.zeros(DIM), x), jnp.asarray(8.0)
        return fit_spheres(rows, evidence, label, 3, dim, jnp.inf).scores(rows, jnp.arange(3), dim)

    left_out = scores(np.ones(40, np.float32), label)[0, 0]
    np.testing.assert_allclose(left_out, scores(np.ones(40, np.float32), np.r_[2, label[1:]])[0, 0], rtol=1e-5)
    others = x[2::2].astype(float)
    variance = others.var(0, ddof=1).mean() * (1 + 1 / 19) * (1 + 2 / (DIM * 18))
    by_hand = np.log(19) - 4 / 19 + multivariate_normal(others.mean(0), variance).logpdf(x[0])
    np.testing.assert_allclose(left_out, by_hand, rtol=1e-4)


def test_a_pieces_scores_are_the_student_densities_with_each_row_left_out():
    """Three far pieces, each long on another axis, so that their pooled covariance is round."""
    own = np.random.default_rng(0).standard_normal((400, 3), np.float32) * np.float32([9, 3, 1])
    x = np.concatenate([np.roll(own, k, axis=1) + 1000 * k for k in range(3)])

    @stage()
    def scores(x, members):
        projection = Projection(jnp.eye(3), jnp.ones(3, bool), x, Anchored.at(jnp.zeros(0), x[:, :0]))
        space, no_junk = Space(x, jnp.eye(3), jnp.zeros(()), jnp.asarray(3.0)), Background(jnp.inf, 1.0)
        return fit_gaussians(projection, space, members, jnp.ones(1200), jnp.full(1200, -1e4), no_junk).gaussians.scores

    ridge, expected = 4 * own.var(0, ddof=1, dtype=float).mean() * np.eye(3), []  # a prior of four rows
    for i in range(20):
        rest = np.delete(own, i, 0).astype(float)
        shape = (398 * np.cov(rest.T) + ridge) / 402 * (1 + 1 / 399)
        expected.append(np.log(399) + multivariate_t(rest.mean(0), shape, 3 * FREEDOM).logpdf(own[i]))
    np.testing.assert_allclose(scores(x, np.float32(np.repeat(np.eye(3), 400, axis=1)))[0, :20], expected, atol=0.03)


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


def test_given_units_show_groups_that_lie_in_a_row_along_one_column():
    x = in_a_row(np.random.default_rng(0), *((200, 10 * j, 1) for j in range(10)))
    assert_classes(x, np.arange(ROWS) // 200, min_weight=0.05)


def test_a_round_class_gets_a_nearly_round_covariance_from_few_rows():
    data = mixture(components=8, weights=None)
    spectra = np.linalg.eigvalsh(jaxld.learn_mixture(data.x, 0.06, key=KEY).covariances())
    assert np.median(spectra[:, -1] / spectra[:, 0]) < 1.45  # the classes' own sample covariances have about 1.8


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


@pytest.mark.parametrize("far", [0, pytest.param(100, marks=known_limit("far rows stretch the box"))])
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


def test_junk_that_is_wide_in_some_columns_joins_no_two_classes():
    """It could steer both the choice of units and the merge test's direction."""
    wrong = 0
    for rng in map(np.random.default_rng, range(40)):
        x = in_a_row(rng, *[(360, 6 * j, 1) for j in range(5)], (200, 0, 1))
        x[1800:, :2] = rng.uniform(-25, 45, (200, 2))
        fit = jaxld.learn_mixture(x, 0.05, key=KEY)
        wrong += gaps(6 * np.arange(5)[:, None] * np.eye(DIM)[0], fit).min(1).max() > 1
    assert wrong <= 1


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
        assert np.mean(labels(turned, 0.05) == 0) > 0.97


@known_limit("the merge test has no view along a curved boundary")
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
    x = np.float32(rng.standard_normal((len(label), 64)) + 20 * np.eye(64)[label])
    # So many rows could hide a variance of 1 + sqrt(64 / 1024), and the batch's quarter of them one of 1.5.
    assert 1 <= jaxld.list_decode(x, 0.06, key=KEY).sigmas.min() <= 1.25**0.5 + 0.02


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


@pytest.mark.parametrize("seed", range(3))
def test_a_small_class_survives_among_junk_at_every_distance(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((ROWS, 64))
    x[200:900] += 8 * np.eye(64)[np.arange(700) % 2]
    x[900:] *= np.exp(rng.uniform(np.log(2.5), np.log(1e4), (1100, 1)))
    assert gaps(x[:200].mean(0), jaxld.learn_mixture(np.float32(x), 0.06, key=KEY)).min() < 0.3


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


def test_sigma_parts_forty_light_groups():
    x = in_a_row(np.random.default_rng(0), *((50, 30 * j, 1) for j in range(40)))
    fit = jaxld.learn_mixture(x, 0.015, sigma=1.0, key=KEY)
    assert fit.ok and len(fit.weights) == 40 and gaps(own_means(x, np.arange(ROWS) // 50), fit).min(1).max() < 0.2


def test_a_shoulder_parts_a_small_class_from_a_large_one():
    assert_classes(in_a_row(np.random.default_rng(0), (1760, 0, 1), (240, 4, 1)), np.arange(ROWS) // 1760, 0.85)


def test_a_trail_of_junk_is_cut_off_a_large_class():
    for rng in map(np.random.default_rng, range(5)):
        x = in_a_row(rng, (ROWS, 0, 1))
        x[:600, 0] += rng.uniform(0, 15, 600)
        assert gaps(np.zeros(DIM), jaxld.learn_mixture(x, ALPHA, key=KEY)).min() < 0.5


def test_two_flat_classes_are_not_left_to_the_background():
    half = np.arange(ROWS) % 2
    assert_classes(np.random.default_rng(0).uniform(-1, 1, (ROWS, DIM)) + np.outer(3 * half, np.eye(DIM)[0]), half)


def test_uniform_junk_is_no_component_in_many_columns():
    x, truth = load_digits(return_X_y=True)
    x[:360] = np.random.default_rng(0).uniform(-8, 24, (360, 64))
    fit = jaxld.learn_mixture(x, 0.04, key=KEY)
    assert np.all(fit.predict(x[:360]) == -1) and abs(fit.outlier_fraction - 0.2) < 0.01
    assert adjusted_rand_score(truth[360:], fit.predict(x[360:])) > 0.7


def test_non_gaussianity_tells_a_gaussian_from_two_that_were_joined(tmp_path):
    x = in_a_row(np.random.default_rng(0), (600, 0, 1), (600, 3, 1), (800, 50, 1))
    fit = jaxld.learn_mixture(x, ALPHA, num_components=2, key=KEY)
    along = (x[:1200, 0] - x[:1200, 0].mean()) / x[:1200, 0].std()
    np.testing.assert_allclose(fit.non_gaussianity, [(3 - np.mean(along**4)) / 24**0.5, 0], atol=0.04)
    np.savez(tmp_path / "fit", **fit.to_dict())
    assert "non_gaussianity" in repr(jaxld.Mixture(**np.load(tmp_path / "fit.npz")))
