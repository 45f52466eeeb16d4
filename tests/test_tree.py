"""Each of the paper's stages, end to end, on data where the answer is worse without it."""

import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, gaps, in_a_row, known_limit, mixture, own_means, radius_holds

import jaxld
from jaxld import Status, datasets
from jaxld.multifilter import Stage, Verdict


def cuts(result):
    return set(result.tree.stage[result.tree.verdict >= Verdict.FILTER])


@pytest.mark.parametrize(
    ("estimator", "junk", "width", "gap"),
    [
        (jaxld.list_decode, 400, 0.5, 20),
        pytest.param(
            jaxld.learn_mixture, 160, 1, 16, marks=known_limit("a small class and its trail pass for one skewed class")
        ),
    ],
)
def test_a_trail_of_junk_does_not_drag_a_mean(estimator, junk, width, gap):
    """Two spheres, of which the first is at zero, and a line of junk between them."""
    for rng in map(np.random.default_rng, range(5)):
        x = in_a_row(rng, (280, 0, 1), (1720 - junk, gap, 1), (junk, 0, width))
        x[-junk:, 0] += rng.uniform(0, gap, junk)
        assert gaps(np.zeros(DIM), estimator(x, ALPHA, key=KEY)).min() < 0.6


def test_a_long_gaussian_stays_whole():
    x = in_a_row(np.random.default_rng(0), (1000, 0, 1), (1000, 100, 1)) * np.float32([6] + [1] * (DIM - 1))
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    assert len(fit.valid) == 2 and fit.outlier_fraction < 0.01


def test_no_sphere_is_carved_out_of_a_flat_bar():
    """The merge test is a significance test, so about one bar in a hundred is split by chance."""
    bars = (np.c_[rng.uniform(0, 50, 2000), rng.normal(size=2000)] for rng in map(np.random.default_rng, range(120)))
    split = sum(len(jaxld.learn_mixture(bar, 0.02, key=KEY).valid) > 1 for bar in bars)
    assert split <= 1


def test_the_quadratic_multifilter_finds_a_group_that_the_covariance_hides():
    x = np.random.default_rng(0).standard_normal((60_000, 24), np.float32)
    x[600:, 0] = 0.3 * x[600:, 0] - 6.5
    x[600:, 1:] *= 1.1
    result = jaxld.list_decode(x, 0.01, sigma=1.0, degree=2, polish=False, key=KEY)
    assert Stage.QUADRATIC in cuts(result) and gaps(np.zeros(24), result).min() < 0.5


def test_degree_two_finds_a_group_whose_norms_the_junk_shares():
    data = datasets.corrupted_gaussian(KEY, 60_000, 24, 0.01, "hidden")
    result = jaxld.list_decode(data.x, 0.01, sigma=1.0, degree=2, polish=False, key=KEY)
    assert gaps(data.mean, result).min() < 1.5 and radius_holds(data.mean, result) and result.radii.max() < 6.5


def test_the_multilinear_multifilter_parts_hidden_groups_that_the_eigenvectors_blend():
    x, means = np.random.default_rng(0).standard_normal((60_000, 24), np.float32), 8 * np.eye(24)[:16]
    x[9600:, :16] *= 0.54  # so that the covariance shows nothing
    x[:9600] += np.repeat(means, 600, 0)
    result = jaxld.list_decode(x, 0.01, sigma=1.0, degree=2, polish=False, key=KEY)
    assert Stage.MULTILINEAR in cuts(result) and radius_holds(means, result)
    assert np.sum(gaps(means, result).min(1) < 1.5) >= 6


def test_the_harmonic_multifilter_removes_junk_that_no_direction_or_ball_shows():
    """The junk lies on a sphere in half of the coordinates."""
    x = np.random.default_rng(0).standard_normal((200_000, 24), np.float32)
    x[-4000:, 12:] = 0
    x[-4000:] *= 9 / np.linalg.norm(x[-4000:], axis=1, keepdims=True)
    result = jaxld.list_decode(x, 0.2, sigma=1.0, degree=2, polish=False, key=KEY)
    assert cuts(result) == {Stage.HARMONIC} and radius_holds(np.zeros(24), result)
    np.testing.assert_allclose(result.support, [0.98], atol=0.002)
    np.testing.assert_allclose(result.spreads, [1], atol=0.005)  # with the junk, 1.023


def test_with_default_settings_degree_two_cuts_a_hidden_group_out_and_so_shrinks_its_radius():
    data = datasets.corrupted_gaussian(KEY, 60_000, 24, 0.01, "hidden")
    result = jaxld.list_decode(data.x, 0.01, key=KEY)
    nearest = gaps(data.mean, result).argmin()
    assert max(cuts(result)) >= Stage.QUADRATIC and radius_holds(data.mean, result)
    assert result.radii[nearest] < 0.7 / 0.01**0.5  # degree 1 certifies about 1 / sqrt(alpha)


@pytest.mark.parametrize("separation", [8, 6])
def test_the_papers_learner_parts_close_components(separation):
    data = mixture(components=5, weights=None, separation=separation, junk=0.05)
    fit = jaxld.learn_mixture(data.x, ALPHA, polish=False, key=KEY)
    assert fit.ok and len(fit.valid) == 5 and gaps(own_means(data.x, data.labels), fit).min(1).max() < 0.1


@pytest.mark.parametrize("size", [None, 8])
def test_the_papers_learner_guesses_every_scale(size):
    sigmas = np.array([0.1, 1, 3])
    data = mixture(separation=16, sigmas=sigmas, junk=0.05)
    fit = jaxld.learn_mixture(data.x, ALPHA, polish=False, size=size, key=KEY)
    assert fit.ok and type(fit) is jaxld.SphericalMixture and fit.valid.sum() == 3
    assert np.all(gaps(own_means(data.x, data.labels), fit).diagonal() < 0.1 * sigmas)
    np.testing.assert_allclose(fit.sigmas[:3], sigmas, rtol=0.05)
    assert np.mean(fit.predict(data.x) == data.labels) > 0.99


def test_the_papers_learner_reduces_the_dimension_and_filters_each_component():
    """In all 300 columns the tree could not part these groups. Junk beside each drags its plain mean by 0.8."""
    data, rng = datasets.spherical_mixture(KEY, 2000, 300, 4, 14), np.random.default_rng(0)
    x, junk = data.x.copy(), rng.random(2000) < 0.1
    x[junk] = (data.model.means + 8 * np.eye(300)[:4])[data.labels[junk]] + rng.normal(0, 0.9, (junk.sum(), 300))
    fit = jaxld.learn_mixture(x, 0.15, sigma=1.0, polish=False, key=KEY)
    assert len(fit.valid) == 4 and gaps(own_means(x, np.where(junk, -1, data.labels)), fit).min(1).max() < 0.3


def test_the_papers_learner_reports_groups_that_it_cannot_part():
    with pytest.warns(RuntimeWarning, match="NO_GROUP"):
        x = in_a_row(np.random.default_rng(0), (1000, 0, 1), (1000, 3, 1))
        assert jaxld.learn_mixture(x, ALPHA, polish=False, key=KEY).status is Status.NO_GROUP


def test_the_papers_learner_is_differentiated_as_an_average():
    data = mixture(separation=16)
    gradient = jax.grad(lambda x: jaxld.learn_mixture(x, ALPHA, polish=False, size=8, key=KEY).means[0, 0])(data.x)
    np.testing.assert_allclose(gradient.sum(0), np.eye(DIM)[0], atol=1e-4)
    assert not gradient[data.labels != 0].any()
