"""Rows that are handed to a fitted result."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import ALPHA, KEY, mixture
from jax.experimental.sparse import BCOO

import jaxld
from jaxld import plot
from jaxld.mixture import reduce_dimension
from jaxld.sklearn import RobustLocation

X = mixture().x
FRAME = pd.DataFrame(X, columns=list("hgfedcba"))


def methods(x):
    fit, listed = (estimator(x, ALPHA, key=KEY) for estimator in (jaxld.learn_mixture, jaxld.list_decode))
    found = [fit.predict, fit.log_prob, fit.responsibilities, listed.scores, listed.inliers, listed.select]
    return [*found, listed.selected_radius, reduce_dimension(x, ALPHA, key=KEY).project]


def test_a_frames_columns_are_read_by_label():
    for method in methods(FRAME):
        np.testing.assert_array_equal(method(FRAME[:50].sort_index(axis=1)), method(X[:50]))
        np.testing.assert_array_equal(method(FRAME.iloc[7].sort_index()), method(X[7]))
        np.testing.assert_array_equal(method(pd.DataFrame(X[:50])), method(X[:50]))
        with pytest.raises(ValueError, match="columns"):
            method(FRAME.rename(columns={"a": "z"}))


def test_labels_are_saved_and_reach_the_plots(tmp_path):
    fit = jaxld.learn_mixture(FRAME, ALPHA, key=KEY)
    np.savez(tmp_path / "fit", **fit.to_dict())
    opened = type(fit)(**np.load(tmp_path / "fit.npz"))
    np.testing.assert_array_equal(opened.predict(FRAME.sort_index(axis=1)), fit.predict(X))
    points = [plot.mixture(fit, x).collections[1].get_offsets() for x in (X, FRAME.sort_index(axis=1))]
    np.testing.assert_array_equal(*points)


def test_scikit_learns_unchecked_integer_labels():
    frame = pd.DataFrame(X)
    location = RobustLocation(0.45, random_state=0).fit(frame)
    np.testing.assert_array_equal(location.transform(frame[frame.columns[::-1]]), location.transform(frame))


def test_a_pytree_must_have_the_fitted_structure():
    tree = {"a": X[:, :2], "b": X[:, 2:].reshape(-1, 2, 3)}
    others = {"b": tree["a"], "c": tree["b"]}, {"a": X[:, :6], "b": X[:, 6:]}, tree | {"b": tree["b"].mT}
    for method in methods(tree):
        np.testing.assert_array_equal(method(jax.tree.map(lambda leaf: leaf[7], tree)), method(X[7:8]))
        for other in others:
            with pytest.raises(ValueError, match="fitted to"):
                method(other)


def test_forms_that_could_be_misread():
    for method in methods(X):
        np.testing.assert_array_equal(method(tuple(X[:8])), method(X[:8]))
        with pytest.raises(ValueError, match="sparse"):
            method(BCOO.fromdense(X[:8]))
        with pytest.raises(ValueError, match="fitted to"):
            method(X[:8, :1])
    with pytest.raises(TypeError, match="sparse"):
        RobustLocation().fit(BCOO.fromdense(X))
    with pytest.raises(ValueError, match="tuple"):
        jaxld.SphericalMixture(tuple(X[:2]), 1.0)


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
def test_batches_of_many_sizes_share_their_programs(convert):
    calls, client = methods(X), jax.devices()[0].client
    whole = [method(convert(X[:512])) for method in calls]
    gc.collect()
    before = len(client.live_executables())
    for count in range(300, 330):
        answers = [method(convert(X[:count])) for method in calls]
        np.testing.assert_array_equal(answers[0], np.asarray(whole[0])[:count])
    assert len(client.live_executables()) <= before


def test_new_column_names_and_keys_compile_nothing():
    def fit_and_use(x):
        jaxld.robust_mean(x, 0.45, key=KEY).distances(x)
        return [method(x) for method in methods(x)]

    def tables(prefix):
        return FRAME.add_prefix(prefix), {f"{prefix}a": X[:, :2], f"{prefix}b": X[:, 2:]}

    client = jax.devices()[0].client
    list(map(fit_and_use, tables("first")))
    before = client.live_executables()  # held, so that none is freed meanwhile
    list(map(fit_and_use, tables("second")))
    assert len(client.live_executables()) == len(before)


def test_float64_results_are_refused_in_float32_only_if_it_would_blur_them():
    def use(offset):
        means, ones = np.float64([[0, 0], [9, 9]]) + offset, np.ones(2)
        listed = jaxld.Candidates(means, ones, ones, ones, ones > 0, ones, 5 * ones, np.int64(0))
        mean = jaxld.RobustMean(means[0], ones[0], ones[0], ones, np.int64(0))
        return (
            lambda: listed.inliers(means).argmax(0),
            lambda: jaxld.SphericalMixture(means, ones).predict(means),
            lambda: mean.distances(means) > 1,
        )

    for near, far in zip(use(1e3), use(1e9), strict=True):
        assert near().tolist() == [0, 1]
        with pytest.raises(ValueError, match="jax_enable_x64"):
            far()


def test_fixed_rows_and_traced_parameters():
    gradient = jax.grad(lambda mean: jaxld.SphericalMixture(mean, 1.0).log_prob(X[:5]).sum())(jnp.zeros((1, 8)))
    np.testing.assert_allclose(gradient[0], X[:5].sum(0), rtol=1e-5)
