"""A radius is true or infinite: no NaN, overflow or short list may shrink one, whatever the status."""

import dataclasses

import jax
import numpy as np
import pytest
from common import DIM, KEY, ROWS, in_a_row

import jaxld
from jaxld import Status
from jaxld import multifilter as mf
from jaxld._core.stage import stage
from jaxld.decode.radii import bounds_from_leaves
from jaxld.decode.worklist import Forest

WEIGHT = np.full(ROWS, 1 / ROWS, np.float32)


def gaussian_subset(sigma=1.0):
    x = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
    return mf.Subset.of(x, WEIGHT, sigma, 1.0, mf.Tails.of(WEIGHT, 0.2, DIM))


@pytest.mark.parametrize("spread", [0, 1e-4])
def test_a_tight_group_is_not_ruled_out_at_degree_two(spread):
    rng, axis = np.random.default_rng(0), np.eye(16)[0]
    x = np.float32(np.r_[spread * rng.normal(size=(1000, 16)), 50 * axis + rng.normal(size=(1000, 16))])
    for seed in range(4):
        radii = jaxld.certify(x, np.outer([50, 90], axis), 0.05, sigma=1.0, degree=2, key=jax.random.key(seed)).radii
        assert 50 <= radii[0] < 55


@pytest.mark.parametrize("spoiled", ["values", "one value", "margins", "ceiling", "kept"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_overflow_rule_out_no_location(spoiled, bad):
    subset = gaussian_subset()
    values, margins, ceiling = np.array(subset.y.T[:1]), np.array(subset.tails.margins()), np.inf
    if spoiled == "margins":
        margins[:] = bad
    elif spoiled == "ceiling":
        ceiling = bad
    elif spoiled == "kept":
        subset = dataclasses.replace(subset, kept=np.float32(np.nan))
    else:
        values[0, : 1 if spoiled == "one value" else None] = bad
    cut, _, ranges = mf.basic_multifilter(subset, values, margins, mf.Stage.HARMONIC, ceiling=ceiling)
    assert cut.verdict == mf.Verdict.YES and ranges[0, 0] <= 0 <= ranges[0, 1]


def test_a_ceiling_below_the_histogram_leaves_the_locations_there():
    subset = gaussian_subset()
    values, margins = np.full((1, ROWS), 10, np.float32), np.full_like(subset.tails.margins(), 20)
    cut, _, ranges = mf.basic_multifilter(subset, values, margins, mf.Stage.HARMONIC, ceiling=1.0)
    assert cut.verdict != mf.Verdict.NO and ranges[0, 0] == -np.inf


@pytest.mark.parametrize("degree", [1, 2])
def test_a_spectrum_that_overflows_is_unbounded(degree):
    subset = gaussian_subset(sigma=1e-25)
    spectrum = mf.spectral_check(subset, degree, KEY)
    assert np.isposinf(spectrum.bounds).all() and mf.certificate(subset, spectrum, degree) == np.inf


@pytest.mark.parametrize("field", ["axes", "spans", "widths"])
def test_a_leaf_with_nan_cylinders_keeps_its_ball(field):
    shape = {"axes": np.eye(3)[:2], "spans": np.array([[-9.0, 9]] * 2), "widths": np.full(2, 9.0)}
    shape[field] = np.nan * shape[field]
    leaf = dataclasses.replace(mf.Leaf.blank(np.zeros((8, 3))), radius=5.0, sigma=1.0, **shape)
    forest = Forest(jax.tree.map(lambda each: np.asarray(each)[None], leaf), 1, True)
    assert 7 <= stage()(bounds_from_leaves)(forest, 2 * np.eye(3)[:1], np.ones(1), np.ones(1, bool))[0] < 7.1


def test_the_selected_radius_holds_on_a_list_that_lost_its_widest_entry():
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match="Raise size"):
        result = jaxld.list_decode(in_a_row(rng, (600, 0, 1), (1400, 3, 0.01)), 0.1, size=1, key=KEY)
    radii = [result.selected_radius(in_a_row(rng, (5, 0, 1))) for _ in range(30)]
    assert np.linalg.norm(result.means[0]) <= min(radii) and max(radii) < 10


def test_the_mean_of_one_row_claims_nothing():
    with pytest.warns(RuntimeWarning, match="few rows"):
        result = jaxld.robust_mean(np.ones((1, DIM)), 0.1, key=KEY)
    assert result.status is Status.TOO_FEW_ROWS and result.radius == np.inf


def test_a_status_prints_as_its_name():
    assert f"{Status.NO_GROUP}" == str(Status.NO_GROUP) == "NO_GROUP"
