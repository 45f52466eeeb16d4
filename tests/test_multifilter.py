import dataclasses

import jax
import numpy as np
import pytest
from common import KEY
from hypothesis import example, given
from hypothesis import strategies as st

from jaxld import multifilter as mf
from jaxld.multifilter import Stage, Verdict
from jaxld.multifilter.certificate import displacement
from jaxld.multifilter.harmonic import variance_bound
from jaxld.multifilter.tails import LEVELS
from jaxld.polynomials import harmonic, hermite_features, to_tensor

ROWS, DIM = 20_000, 8
WEIGHT = np.full(ROWS, 1 / ROWS, np.float32)
AXES = np.eye(DIM, dtype=np.float32)


def noise(seed=0, dim=DIM):
    return np.random.default_rng(seed).standard_normal((ROWS, dim), np.float32)


def subset_of(x, inliers):
    """The first `inliers` rows are the inliers, here and below."""
    return mf.Subset.of(x, WEIGHT, 1.0, 1.0, mf.Tails.of(WEIGHT, inliers / ROWS, x.shape[1]))


def step(x, inliers, degree):
    tails = mf.Tails.of(WEIGHT, inliers / ROWS, x.shape[1])
    return mf.main_subroutine(x, WEIGHT, mf.Node.root(WEIGHT > 0, 1.0, tails, x.shape[1]), tails, KEY, degree)


def assert_multifilter_condition(verdict, keep, kept, inliers):
    assert verdict != Verdict.NO
    if verdict != Verdict.YES:
        keep = np.asarray(keep)[: 1 + bool(verdict == Verdict.SPLIT)]
        assert np.sum(keep.sum(1) ** 2) <= ROWS**2 and keep.sum(1).max() < ROWS
        assert np.any(keep[:, :inliers].mean(1) >= np.asarray(kept)[: len(keep)] - 1e-3)
        assert min(kept[: len(keep)]) >= 0.6 - 1e-6


def assert_cuts(cut, stage, inliers):
    assert cut.verdict in (Verdict.FILTER, Verdict.SPLIT) and cut.stage == stage
    assert_multifilter_condition(cut.verdict, cut.keep, cut.kept, inliers)


def power(vector, degree):
    return np.einsum(*[item for i in range(degree) for item in (vector, [i])])


def test_ball_clears_junk_that_is_wide_in_every_direction():
    x = noise(dim=32)
    x[5000:] *= 30 / np.linalg.norm(x[5000:], axis=1, keepdims=True)
    subset = subset_of(x, 5000)
    cut = mf.ball_multifilter(subset, mf.certificate(subset, mf.spectral_check(subset, 1, KEY), 1))
    assert_cuts(cut, Stage.BALL, 5000)
    assert not cut.keep[0, 5000:].any()


def test_basic_splits_two_groups_that_no_ball_can():
    x = noise()
    x[ROWS // 2 :] += 10 * AXES[0]
    outcome = step(x, 2000, 1)
    assert (outcome.verdict, outcome.stage) == (Verdict.SPLIT, Stage.BASIC)
    sides = sorted(np.asarray(child.keep)[: ROWS // 2].mean() for child in outcome.children)
    assert sides[0] < 0.01 and sides[1] > 0.99


def test_basic_says_no_when_the_rows_are_too_spread_out():
    x = noise()
    x[:, 0] = np.linspace(-100, 100, ROWS)
    assert mf.linear_multifilter(subset_of(x, 10_000), AXES[:1])[0].verdict == Verdict.NO


def test_basic_says_yes_and_bounds_the_mean_of_a_clean_gaussian():
    subset = subset_of(noise(), ROWS)
    cut, ranges = mf.linear_multifilter(subset, AXES[:1])
    assert cut.verdict == Verdict.YES
    assert -0.6 < ranges[0, 0] < -subset.mean[0] < ranges[0, 1] < 0.6


@pytest.mark.parametrize("share", [0.5, 0.3, 0.1])
def test_a_two_point_class_of_unit_variance_is_not_lost(share):
    x = noise()
    x[:, 0] = ((np.arange(ROWS) < share * ROWS) - share) / np.sqrt(share * (1 - share))
    cut = mf.linear_multifilter(subset_of(x, ROWS), AXES[:1])[0]
    assert_multifilter_condition(cut.verdict, cut.keep, cut.kept, ROWS)


def test_degree_two_cuts_what_the_covariance_cannot_show():
    x = noise()
    x[400:, 0] *= 0.3
    x[400:, 0] -= 6.5
    x[400:, 1:] *= 1.1
    assert np.abs(np.linalg.eigh(np.cov(x.T))[1][0, -4:]).max() < 0.3
    assert step(x, 400, 1).verdict == Verdict.YES
    outcome = step(x, 400, 2)
    assert (outcome.verdict, outcome.stage) == (Verdict.SPLIT, Stage.QUADRATIC)
    assert max(child.keep[:400].sum() / child.keep.sum() for child in outcome.children) > 0.9


def test_multilinear_cuts_where_the_tensors_eigenvectors_do_not():
    x = noise()
    x[:1000] += 9 * AXES[7]
    tensor = sum(power(axis, 3) for axis in AXES[:4]) + 0.5 * power(AXES[7], 3)
    subset, unfolded = subset_of(x, 1000), tensor.reshape(DIM, -1)
    assert mf.degree2_homogeneous(subset, unfolded @ unfolded.T, 3).verdict == Verdict.YES
    assert_cuts(mf.multilinear_multifilter(subset, tensor, KEY), Stage.MULTILINEAR, 1000)


@st.composite
def problems(draw):
    """Inliers about the origin, from round to flat, among groups of junk."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    inliers, groups = draw(st.sampled_from([300, 2000, 12_000])), draw(st.integers(1, 12))
    x = rng.standard_normal((ROWS, DIM))
    x[:inliers] *= rng.uniform(draw(st.sampled_from([0, 1])), 1, DIM)
    centres = rng.standard_normal((groups, DIM)) * draw(st.floats(0.5, 8))
    x[inliers:] = x[inliers:] * draw(st.floats(0, 3)) + centres[rng.integers(groups, size=ROWS - inliers)]
    return x.astype(np.float32), inliers, rng


@pytest.mark.parametrize("stage", ["basic", "quadratic", "multilinear", "harmonic"])
@given(problem=problems())
@example(problem=(noise() + np.outer(np.arange(ROWS) >= 8000, 30 * AXES[0]), 8000, None))
def test_multifilter_condition(stage, problem):
    x, inliers, _ = problem
    subset, degree = subset_of(x, inliers), {"basic": 1, "quadratic": 2}.get(stage, 3)
    spectrum = mf.spectral_check(subset, degree, KEY)
    tensor = to_tensor(spectrum.vectors[0], DIM, degree)
    cut = {
        "basic": lambda: mf.linear_multifilter(subset, tensor[None])[0],
        "quadratic": lambda: mf.degree2_homogeneous(subset, tensor),
        "multilinear": lambda: mf.multilinear_multifilter(subset, tensor, KEY),
        "harmonic": lambda: mf.harmonic_multifilter(subset, tensor, mf.certificate(subset, spectrum, 3), KEY),
    }[stage]()
    assert_multifilter_condition(cut.verdict, cut.keep, cut.kept, inliers)
    # YES is a claim too: along the stage's first direction, the rows are no wider than one cut's margins.
    along = np.asarray(subset.y) @ np.linalg.svd(np.reshape(tensor, (DIM, -1)))[0][:, 0]
    assert cut.verdict != Verdict.YES or along.std() <= subset.tails.margins()[LEVELS.index(0.1)] + 2


@given(problem=problems())
def test_main_subroutine_keeps_the_inliers_and_certifies_them(problem):
    x, inliers, _ = problem
    outcome = step(x, inliers, 2)
    children = jax.tree.map(lambda *both: np.stack(both), *outcome.children)
    assert_multifilter_condition(outcome.verdict, children.keep, children.kept, inliers)
    leaf = jax.device_get(outcome.leaf)
    assert np.linalg.norm(leaf.mean) <= leaf.radius
    for axis, span, width in zip(leaf.axes, leaf.spans, leaf.widths, strict=True):
        along = -leaf.mean @ axis
        assert span[0] <= along <= span[1] and np.linalg.norm(leaf.mean + along * axis) <= width


@pytest.mark.parametrize(("dim", "degree"), [(8, 1), (64, 1), (8, 3), (600, 1), (40, 2), (14, 3)])
def test_spectral_check_bounds_the_explicit_matrix(dim, degree):
    x, weight = noise(dim=dim)[:2000], WEIGHT[:2000]
    x[:100, 0] += 5
    subset = mf.Subset.of(x, weight, 1.0, 1.0, mf.Tails.of(weight, 0.01, dim))
    spectrum = mf.spectral_check(subset, degree, KEY)
    features = np.asarray(hermite_features(subset.y, degree), float)
    values, vectors = np.linalg.eigh(np.cov(features.T, bias=True))
    assert np.all(values[:-3:-1] <= spectrum.bounds) and np.all(spectrum.bounds <= 1.15 * values[:-3:-1])
    assert abs(vectors[:, -1] @ spectrum.vectors[0]) > 0.99
    np.testing.assert_allclose(spectrum.offset, np.linalg.norm(features.mean(0)), atol=1e-3)


def test_a_leaf_narrows_the_slab_that_its_parent_left():
    tails = mf.Tails.of(WEIGHT, 0.5, DIM)
    node = dataclasses.replace(mf.Node.root(WEIGHT > 0, 1.0, tails, DIM), span=np.float32([-0.1, 9]))
    leaf = mf.main_subroutine(noise(), WEIGHT, node, tails, KEY, 1).leaf
    # Half of a Gaussian's rows are centred within 0.8 of its mean; the margins add to that.
    assert leaf.spans[1, 0] == pytest.approx(-0.1 - leaf.mean[0]) and 0 < leaf.spans[1, 1] < 1.5


def test_displacement_matches_the_closed_forms():
    np.testing.assert_allclose(displacement(2.0, 0.0, 99.0, 1), np.sqrt(198), rtol=1e-5)
    np.testing.assert_allclose(displacement(2.0, 0.0, 99.0, 2), np.sqrt(1 + np.sqrt(396)), rtol=1e-4)
    cubic = np.roots([1, 0, -3, -np.sqrt(6 * 198)]).real.max()
    np.testing.assert_allclose(displacement(2.0, 0.0, 99.0, 3), cubic, rtol=1e-4)


def test_certificate_covers_the_most_extreme_subset_and_falls_with_degree():
    x = noise()
    subset = subset_of(x, 200)
    radii = [mf.certificate(subset, mf.spectral_check(subset, d, KEY), d) for d in (1, 2, 3)]
    assert radii[0] > radii[1] > radii[2] > np.sort(x[:, 0])[-200:].mean()


@pytest.mark.parametrize("flatness", [1.0, 0.5, 0.1])
def test_variance_bound_covers_flat_gaussians(flatness):
    """The polynomial x0 |x|^2, whose variance is many times larger on a flat Gaussian than on a round one."""
    dim = 32
    tensor = np.einsum("i,jk->ijk", np.eye(dim)[0], np.eye(dim))
    tensor = (tensor + tensor.transpose(1, 0, 2) + tensor.transpose(1, 2, 0)).astype(np.float32)
    tensor /= np.linalg.norm(tensor)
    x = noise(dim=dim) * np.where(np.arange(dim) == 0, 1, flatness).astype(np.float32)
    variance = np.var(harmonic(tensor, x))
    assert variance <= variance_bound(tensor, 0.0)
    assert flatness > 0.1 or variance > 10
