import numpy as np
import pytest
from common import gaps, mixture, own_means
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxld import Status
from jaxld.sklearn import ListDecodableMean, RobustLocation, RobustMixture, RobustSphericalMixture

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "A repeated row is more evidence; a heavy one is not.",
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a dozen random rows often hold no group
@parametrize_with_checks(
    [RobustMixture(), RobustSphericalMixture(), ListDecodableMean(), RobustLocation()],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline():
    data = mixture(junk=0.05)
    means, x = own_means(data.x, data.labels), data.x.copy()
    x[np.argmax(data.labels < 0)] = np.nan
    for last in (RobustSphericalMixture(0.1, random_state=0), ListDecodableMean(random_state=0)):
        pipeline = make_pipeline(RobustLocation(0.45, random_state=0), last).fit(x)
        assert np.linalg.norm(pipeline[0].location_ - means[0]) < 0.1
        assert adjusted_rand_score(data.labels, pipeline.predict(x)) > 0.97
    assert gaps(means - pipeline[0].location_, last.candidates_).min(1).max() < 0.1


def test_robust_location_has_what_users_of_min_cov_det_expect():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 8)) @ rng.standard_normal((8, 8)) * np.geomspace(0.01, 100, 8)
    clean = EmpiricalCovariance().fit(x[400:])
    x[:400, 0] += 20 * x[:, 0].std()
    fitted = RobustLocation(0.25, random_state=0).fit(x)
    assert fitted.status_ is Status.OK and not fitted.support_[:400].any()
    scales = np.sqrt(np.diag(clean.covariance_))
    np.testing.assert_allclose(
        *(c / np.outer(scales, scales) for c in (fitted.covariance_, clean.covariance_)), atol=0.02
    )
    offsets = x - fitted.location_
    expected = np.sum(offsets * np.linalg.solve(np.float64(fitted.covariance_), offsets.T).T, axis=1)
    np.testing.assert_allclose(fitted.mahalanobis(x), expected, rtol=0.01)


def test_list_decodable_mean_labels_its_own_rows():
    data, estimator = mixture(), ListDecodableMean(random_state=0)
    assert adjusted_rand_score(data.labels, estimator.fit_predict(data.x)) > 0.99
    np.testing.assert_allclose(estimator.sigmas_[:3], 1, atol=0.25)
