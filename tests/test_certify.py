"""Radii for centres from anywhere, and for a mixture's components."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROOT, ROWS, gaps, in_a_row, mixture, own_means

import jaxld
from jaxld import Status

ATTACK = runpy.run_path(str(ROOT / "scripts" / "attack_radii.py"))
EAST = np.eye(DIM)[0]


def ten_groups(separation):
    centres = separation * np.concatenate([np.eye(DIM), -np.eye(DIM)[:2]]) / 2**0.5
    x = np.repeat(centres, 200, 0) + np.random.default_rng(0).standard_normal((ROWS, DIM))
    return np.float32(x), centres


@pytest.mark.parametrize("name", ATTACK["ATTACKS"])
def test_a_slice_of_the_attack(name):
    ratios = ATTACK["ratios"](name, (ROWS, DIM, ALPHA), range(12))
    assert 0.02 < np.nanmax(ratios) <= 1


def test_the_voronoi_certificate_brings_a_clean_groups_radius_near_its_sampling_error():
    x, centres = ten_groups(16)
    result = jaxld.list_decode(x, ALPHA, sigma=1.0, key=KEY)
    leaves = result.tree.radius[result.tree.verdict == 0]
    assert np.all(gaps(centres, result).min(0) <= result.radii) and result.radii.max() < 0.9 < leaves.max()


@pytest.mark.parametrize("fog", [None, 30], ids=["clean", "in junk"])
def test_groups_too_close_for_the_tree_get_small_radii(fog):
    rng, means = np.random.default_rng(0), 10 / 2**0.5 * np.eye(64)[:20]
    x = np.repeat(means, 1000, 0) + rng.standard_normal((20_000, 64))
    junk, weight = (fog or 0) * rng.standard_normal((4000, 64)), np.r_[np.ones(20_000), np.full(4000, bool(fog))]
    centres = own_means(x, np.arange(20_000) // 1000)
    radii = jaxld.certify(
        np.r_[x, junk], centres, 1000 / weight.sum(), sigma=1, degree=1, sample_weight=weight, key=KEY
    ).radii
    assert np.all(np.linalg.norm(centres - means, axis=1) <= radii) and radii.max() < 2


@pytest.mark.parametrize("sigma", [1.0, 0.5])
def test_a_gaussian_that_straddles_many_cells_is_not_ruled_out(sigma):
    """Junk fills each cell, and the real rows lie at the corner where all the cells meet."""
    rng, centres = np.random.default_rng(0), 6 * np.eye(DIM)
    x = np.r_[
        sigma * rng.standard_normal((200, DIM)) + 6 / DIM, np.repeat(centres, 225, 0) + rng.standard_normal((1800, DIM))
    ]
    radii = jaxld.certify(x, centres, ALPHA, sigma=1.0, key=KEY).radii
    assert np.all(np.linalg.norm(centres - 6 / DIM, axis=1) <= radii) and np.isfinite(radii).all()


def test_right_centres_get_small_radii_and_a_missed_group_a_large_one():
    x, centres = ten_groups(20)
    found = own_means(x, np.arange(ROWS) // 200)
    right = jaxld.certify(x, found, ALPHA, sigma=1.0, key=KEY)
    assert right.ok and np.all(np.linalg.norm(found - centres, axis=1) <= right.radii) and right.radii.max() < 0.8
    found[3] = 1000  # so that no centre is near group 3, and no group near centre 3
    radii = np.asarray(jaxld.certify(x, found, ALPHA, sigma=1.0, key=KEY).radii)
    distances = np.linalg.norm(found - centres[3], axis=1)
    assert np.isinf(radii[3]) and distances.min() <= radii[distances.argmin()] < distances.min() + 1.5


def test_certify_under_jit_with_a_pytree():
    x, centres = ten_groups(20)

    def radii(x, centres):
        parts = ({"a": each[:, :3], "b": each[:, 3:]} for each in (x, centres))
        return jaxld.certify(*parts, ALPHA, sigma=1.0, key=KEY).radii

    np.testing.assert_allclose(jax.jit(radii)(x, centres), radii(x, centres), rtol=1e-3)


def test_a_centre_outside_the_rows_span_answers_for_its_whole_distance():
    x = np.zeros((40, 300), np.float32)
    x[:, :100] = np.random.default_rng(0).standard_normal((40, 100))
    assert 100 < jaxld.certify(x, 100 * np.eye(300)[-1], 1.0, sigma=1.0, key=KEY).radii[0] < 106


@pytest.mark.parametrize(
    ("means", "sigma", "message"),
    [(np.zeros((2, 3)), 1, "means has"), (np.full((1, DIM), np.nan), 1, "NaN"), (EAST, None, "needs sigma")],
)
def test_bad_arguments_are_named(means, sigma, message):
    with pytest.raises(ValueError, match=message):
        jaxld.certify(mixture().x, means, ALPHA, sigma=sigma, key=KEY)


def test_certify_reports_that_no_group_is_tight_enough():
    with pytest.warns(RuntimeWarning, match="raise sigma"):
        result = jaxld.certify(mixture().x, EAST, ALPHA, sigma=0.01, key=KEY)
    assert result.status is Status.NO_GROUP and np.isinf(result.radii).all()


def test_trusted_rows_give_a_radius_that_follows_their_scatter():
    """One wide direction among 200, and a ball that says nothing. A sphere that wide would put their mean 7 off."""
    fields = [np.zeros((1, 200)), [1e3], [1], [1], [True], [1], [1]]
    result = jaxld.Candidates(
        *(jnp.asarray(field, bool if field[0] is True else float) for field in fields), jnp.asarray(0)
    )
    draws = np.random.default_rng(0).standard_normal((200, 5, 200)) * np.where(np.arange(200) == 0, 1, 0.05)
    errors = np.linalg.norm(draws.mean(1), axis=1)
    bounds = np.array([result.selected_radius(rows, 0.1) for rows in draws]) - errors
    assert np.all(errors <= bounds) and bounds.max() < 3


@pytest.mark.parametrize("covariance", ["auto", "spherical"])
def test_components_radii_hold_and_follow_their_scales(covariance):
    sigmas = np.array([1, 0.1, 3])
    data = mixture(sigmas=sigmas, junk=0.05)
    fit = jaxld.learn_mixture(data.x, ALPHA, covariance=covariance, key=KEY)
    fresh = np.array(data.model.sample(KEY, ROWS))
    fresh[:5] = np.nan
    radii = np.asarray(fit.certify(fresh, 0.02, key=KEY))
    assert np.all(gaps(data.model.means, fit).diagonal() <= radii) and np.all(radii < 1.2 * sigmas)


def test_a_cell_that_holds_half_a_gaussian_allows_for_the_other_half():
    x = in_a_row(np.random.default_rng(0), (ROWS, 0, 1))
    radii = jaxld.SphericalMixture(np.outer([-0.8, 0.8], EAST), 1.0).certify(x, 0.0, key=KEY)
    assert np.all(radii >= 0.8) and np.all(radii < 3)


def test_junk_in_a_cell_is_allowed_for():
    x = in_a_row(np.random.default_rng(0), (1600, 0, 1), (400, 3, 0))
    model = jaxld.SphericalMixture(np.outer([0.6, 50], EAST), 1.0, [1, 0])
    radii = jax.jit(lambda x: model.certify(x, 0.2, key=KEY))(x)
    assert 0.6 <= radii[0] < 1.3 and np.isinf(radii[1])


@pytest.mark.parametrize("stretch", [[1] * DIM, [2] + [1] * (DIM - 1)], ids=["no rows in the cell", "too wide"])
def test_a_components_radius_is_infinite_where_the_assumptions_fail(stretch):
    x = in_a_row(np.random.default_rng(0), (ROWS, 30 * (stretch[0] == 1), 1)) * np.float32(stretch)
    assert np.isinf(jaxld.SphericalMixture(np.outer([0, -50], EAST), 1.0).certify(x, 0.01, key=KEY)).all()


def test_one_process_certifies_in_both_precisions():
    x, centres = ten_groups(20)
    single = jaxld.certify(x, centres, ALPHA, sigma=1.0, key=KEY).radii
    with jax.enable_x64(True):
        double = np.asarray(jaxld.certify(x, centres, ALPHA, sigma=1.0, key=KEY).radii)
    np.testing.assert_allclose(double, single, rtol=0.2)
