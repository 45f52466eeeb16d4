import jax
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, gaps, mixture, own_means
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import jaxld
from jaxld import SphericalMixture, Status, datasets
from jaxld.mixture import reduce_dimension


def assert_matches(fit, data, tolerance=0.1):
    real, sigmas = data.labels >= 0, np.asarray(data.model.sigmas)
    distances = gaps(own_means(data.x, data.labels), fit)
    match = distances.argmin(1)
    assert fit.ok and distances.shape == (len(sigmas),) * 2
    assert np.all(distances.min(1) <= tolerance * sigmas)
    np.testing.assert_allclose(np.asarray(fit.sigmas)[match], sigmas, rtol=0.08)
    np.testing.assert_allclose(np.asarray(fit.weights)[match], np.bincount(data.labels[real]) / real.sum(), rtol=0.1)
    labels = np.asarray(fit.predict(data.x))
    assert np.mean(labels[real] == match[data.labels[real]]) > 0.97
    assert real.all() or np.mean(labels[~real] == -1) > 0.9
    np.testing.assert_allclose(fit.outlier_fraction, 1 - real.mean(), atol=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"junk": 0.15}, {"sigmas": [0.02, 1, 20]}, {"components": 8, "weights": None, "separation": 6}],
    ids=["clean", "junk", "scales", "close"],
)
def test_count_and_parameters(options):
    data = mixture(**options)
    assert_matches(jaxld.learn_mixture(data.x, ALPHA, key=KEY), data)


@pytest.mark.parametrize("covered", [1, 4])
def test_a_wide_gaussian_is_a_component_whatever_it_covers(covered):
    data = mixture(components=covered, weights=None, separation=8)
    x = data.x.copy()
    x[:300] = x.mean(0) + 4 * np.random.default_rng(0).standard_normal((300, DIM))
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    assert len(fit.weights) == covered + 1 and gaps(data.model.means, fit).min(1).max() < 0.3


def test_known_sigma_parts_groups_that_no_valley_does():
    data = mixture(components=2, weights=None, separation=3.2)
    fit = jaxld.learn_mixture(data.x, ALPHA, sigma=1.0, key=KEY)
    assert len(fit.weights) == 2 and gaps(data.model.means, fit).min(1).max() < 0.3
    with pytest.warns(RuntimeWarning, match="raise sigma"):
        assert jaxld.learn_mixture(data.x, ALPHA, sigma=0.1, key=KEY).status is Status.NO_GROUP


@pytest.mark.parametrize(("components", "separation"), [(1, 10), (3, 2), (3, 10), (6, 10)])
def test_num_components_is_honoured(components, separation):
    data = mixture(components=components, weights=None, separation=separation, junk=0.05)
    fit = jaxld.learn_mixture(data.x, ALPHA, num_components=3, key=KEY)
    assert fit.ok and len(fit.weights) == 3 and fit.outlier_fraction < 0.07
    assert components != 3 or gaps(data.model.means, fit).min(1).max() < 0.7


@pytest.mark.parametrize("seed", range(4))
def test_skewed_and_elongated_classes_stay_whole_above_flat_noise(seed):
    rng = np.random.default_rng(seed)
    skewed = rng.gamma(2, 1, (600, 2))
    long = rng.standard_normal((600, 2)) * [4, 0.8] + [0, -10]
    heavy = rng.standard_t(5, (600, 2)) + [-12, 4]
    x = np.concatenate([skewed, long, heavy, rng.uniform(-60, 60, (200, 2))])
    fit = jaxld.learn_mixture(x, 0.05, key=jax.random.key(seed))
    labels = np.asarray(fit.predict(x))
    assert len(fit.weights) == 3 and np.mean(labels[:1800] == -1) < 0.02 and np.mean(labels[1800:] == -1) > 0.8
    assert adjusted_rand_score(np.arange(1800) // 600, labels[:1800]) > 0.9


@pytest.mark.parametrize("seed", [0, 6, 7])
def test_many_dimensions(seed):
    data = datasets.spherical_mixture(jax.random.key(seed), ROWS, 300, 4, 12, junk=0.1)
    assert_matches(jaxld.learn_mixture(data.x, ALPHA, key=KEY), data, tolerance=0.2)


@pytest.mark.parametrize(("sigma", "sigmas"), [(1.0, 1.0), (None, 1.0), (None, [0.03, 0.3, 3, 30])])
def test_each_mean_is_close_to_the_subspace_in_its_own_sigma(sigma, sigmas):
    data = datasets.spherical_mixture(KEY, ROWS, 300, 4, 12, sigmas=sigmas, junk=0.1)
    subspace, means = reduce_dimension(data.x, ALPHA, sigma=sigma, key=KEY), data.model.means
    np.testing.assert_allclose(np.inner(subspace.basis, subspace.basis), np.eye(28), atol=1e-4)
    distances = np.linalg.norm(subspace.lift(subspace.project(means)) - means, axis=1)
    assert np.all(distances <= 2 * np.sqrt(300 / 450) * data.model.sigmas)  # twice the error of a class's own mean


def test_the_subspace_does_not_depend_on_the_order_of_the_rows():
    x, means = np.random.default_rng(0).standard_normal((ROWS, 300), np.float32), np.outer([6, -6], np.eye(300)[0])
    subspace = reduce_dimension(x + np.tile(means, (ROWS // 2, 1)), ALPHA, key=KEY)  # the two classes take turns
    assert np.linalg.norm(subspace.lift(subspace.project(means)) - means, axis=1).max() <= 2 * np.sqrt(300 / 1000)
    assert subspace.project(x[:0]).shape == (0, 28)


def tilted():
    """Two classes with covariances of their own, in columns of very different units."""
    rng, label = np.random.default_rng(0), np.arange(ROWS) % 2
    x = np.einsum(
        "ij,ijk->ik", rng.standard_normal((ROWS, DIM)), (np.eye(DIM) + 0.3 * rng.standard_normal((2, DIM, DIM)))[label]
    )
    return np.float32((x + 8 * label[:, None]) * np.geomspace(0.01, 100, DIM)), label


def test_covariances_densities_and_samples_follow_the_shapes():
    x, label = tilted()
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    found, drawn, covariances = (
        np.asarray(fit.predict(x)),
        np.asarray(fit.sample(KEY, 40_000)),
        np.float64(fit.covariances()),
    )
    assert isinstance(fit, jaxld.Mixture) and adjusted_rand_score(label, found) == 1
    np.testing.assert_allclose(np.trace(covariances, axis1=1, axis2=2), DIM * fit.sigmas**2, rtol=1e-4)
    units, densities = x.std(0, dtype=float), []
    for k, covariance in enumerate(covariances):
        scale = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
        for rows in (x[found == k], drawn[np.asarray(fit.predict(drawn)) == k]):
            np.testing.assert_allclose(np.cov(rows.T) / scale, covariance / scale, atol=0.04)
        gaussian = multivariate_normal(fit.means[k] / units, covariance / np.outer(units, units))
        densities.append(np.log(fit.weights[k]) + gaussian.logpdf(x / units) - np.log(units).sum())
    np.testing.assert_allclose(fit.log_prob(x), np.logaddexp(*densities), atol=0.02)


def test_the_density_in_more_columns_than_a_shape_spans():
    x = np.float32(load_digits().data + np.random.default_rng(0).standard_normal((1797, 64)))
    fit = jaxld.learn_mixture(x, 0.048, key=KEY)
    parts = zip(np.float64(fit.means), np.float64(fit.covariances()), strict=True)
    densities = np.array([multivariate_normal(mean, covariance).logpdf(x) for mean, covariance in parts])
    np.testing.assert_allclose(fit.log_prob(x), logsumexp(densities + np.log(fit.weights)[:, None], axis=0), atol=0.02)


def test_shapes_are_saved_and_padded(tmp_path):
    x, _ = tilted()
    fit, padded = (jaxld.learn_mixture(x, ALPHA, size=size, key=KEY) for size in (None, 40))
    np.savez(tmp_path / "fit", **fit.to_dict())
    for other in (jaxld.Mixture(**np.load(tmp_path / "fit.npz")), padded):
        np.testing.assert_allclose(other.log_prob(x), fit.log_prob(x), rtol=1e-5)
        np.testing.assert_array_equal(other.predict(x), fit.predict(x))


def test_spheres_on_request():
    data = mixture(junk=0.1)
    fit = jaxld.learn_mixture(data.x * np.float32([1.3] + [1] * 7), ALPHA, covariance="spherical", key=KEY)
    assert (
        type(fit) is SphericalMixture and adjusted_rand_score(data.labels, fit.predict(data.x * [1.3, *[1] * 7])) > 0.98
    )
    np.testing.assert_array_equal(SphericalMixture(**fit.to_dict()).predict(data.x), fit.predict(data.x))
    np.testing.assert_allclose(fit.covariances(), fit.sigmas[:, None, None] ** 2 * np.eye(DIM)[None])
    with pytest.raises(ValueError, match="covariance"):
        jaxld.learn_mixture(data.x, ALPHA, covariance="full", key=KEY)


def test_progress(capsys):
    jaxld.learn_mixture(mixture().x, ALPHA, key=KEY, progress=True)
    assert "1/1" in capsys.readouterr().err


def test_own_parameters_score_as_in_scikit_learn():
    x = mixture().x
    theirs = GaussianMixture(3, covariance_type="spherical", random_state=0).fit(x.astype(float))
    ours = SphericalMixture(theirs.means_, np.sqrt(theirs.covariances_), 5 * theirs.weights_)
    np.testing.assert_allclose(ours.log_prob(x), theirs.score_samples(x), rtol=1e-5)
    np.testing.assert_allclose(ours.responsibilities(x), theirs.predict_proba(x), atol=1e-4)
    np.testing.assert_array_equal(ours.predict(x), theirs.predict(x))
    strange = np.float32([[np.nan] * DIM, [1e30] * DIM])
    assert ours.predict(strange).tolist() == [-1, -1] and ours.log_prob(strange)[0] == -np.inf
    assert np.isfinite(ours.responsibilities(strange)).all()


def test_samples_follow_the_model():
    rows = np.asarray(SphericalMixture([[0, 0], [100, 0]], [1, 3], [0.25, 0.75]).sample(KEY, 20_000))
    far = rows[:, 0] > 50
    np.testing.assert_allclose([far.mean(), rows[~far].std(), rows[far, 1].std()], [0.75, 1, 3], rtol=0.03)


@pytest.mark.parametrize(("sigmas", "weights"), [([1, 2, 3], None), ([1, 0], None), (1, [1, -1])])
def test_bad_parameters_are_refused(sigmas, weights):
    with pytest.raises(ValueError, match="sigmas"):
        SphericalMixture([[0, 0], [1, 1]], sigmas, weights)
