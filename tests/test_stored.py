"""Results that a released version saved, with what their methods returned then."""

import numpy as np
import pandas as pd
import pytest
from common import ROOT

import jaxld

FORMATS = {
    "format_1": ["Candidates", "SphericalMixture", "RobustMean"],
    "format_2": ["Candidates", "Mixture", "RobustMean"],
}
FOLDER = ROOT / "tests" / "stored"


@pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder in FORMATS for name in FORMATS[folder]])
def test_every_field_opens(folder, name):
    saved = np.load(FOLDER / folder / f"{name}.npz")
    result = getattr(jaxld, name)(**saved)
    assert result.ok
    for field in saved:
        if field == "columns":
            np.testing.assert_array_equal(result.to_dict()[field], saved[field])
        else:
            np.testing.assert_allclose(result.to_dict()[field], saved[field], rtol=1e-6)


@pytest.mark.parametrize(
    ("folder", "method"),
    [(folder, method) for folder in FORMATS for method in np.load(FOLDER / folder / "answers.npz") if "." in method],
)
def test_methods_answer_as_they_did(folder, method):
    (name, attribute), answers = method.split("."), np.load(FOLDER / folder / "answers.npz")
    saved = np.load(FOLDER / folder / f"{name}.npz")
    rows = pd.DataFrame(answers["rows"], columns=saved.get("columns"))
    found = getattr(getattr(jaxld, name)(**saved), attribute)(rows)
    np.testing.assert_allclose(found, answers[method], rtol=1e-4, atol=1e-6 * (attribute == "responsibilities"))
