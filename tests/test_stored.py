"""Results that a released version saved, with what their methods returned then."""

import numpy as np
import pytest
from common import ROOT

import jaxld

FOLDER = ROOT / "tests" / "stored" / "format_1"


@pytest.mark.parametrize("name", ["Candidates", "SphericalMixture", "RobustMean"])
def test_every_field_opens(name):
    saved = np.load(FOLDER / f"{name}.npz")
    result = getattr(jaxld, name)(**saved)
    assert result.ok
    for field in saved:
        np.testing.assert_allclose(result.to_dict()[field], saved[field], rtol=1e-6)


@pytest.mark.parametrize(
    "method", ["Candidates.scores", "Candidates.inliers", "SphericalMixture.predict", "SphericalMixture.log_prob"]
)
def test_methods_answer_as_they_did(method):
    (name, attribute), answers = method.split("."), np.load(FOLDER / "answers.npz")
    result = getattr(jaxld, name)(**np.load(FOLDER / f"{name}.npz"))
    np.testing.assert_allclose(getattr(result, attribute)(answers["rows"]), answers[method], rtol=1e-4)
