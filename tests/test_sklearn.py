import numpy as np
import pytest
from common import gaps, mixture, own_means
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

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
