"""Every estimator, on arrays as people have them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common import ALPHA, DIM, KEY, ROWS, gaps, in_a_row, mixture, output_of, own_means, start_python
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

import jaxld

DATA = mixture()
X, MEANS = DATA.x, own_means(DATA.x, DATA.labels)


def assert_all_find(x, means, sigma=1.0, **options):
    """The mixture and the list have all three groups; the robust mean is the largest."""
    fit, listed = (estimator(x, ALPHA, key=KEY, **options) for estimator in (jaxld.learn_mixture, jaxld.list_decode))
    assert len(fit.weights) == 3
    assert gaps(means, fit).min(1).max() < 0.15 * sigma and gaps(means, listed).min(1).max() < 0.15 * sigma
    assert np.linalg.norm(jaxld.robust_mean(x, 0.45, key=KEY, **options).mean - means[0]) < 0.15 * sigma


def spoiled(value, count=20):
    x = X.copy()
    x[:count, :: 1 if count > 20 else 3] = value
    return x


FORMS = {
    "nan": (spoiled(np.nan), MEANS),
    "infinite": (spoiled(-np.inf), MEANS),
    "huge": (spoiled(3e38), MEANS),
    "huge float64": (np.where(np.isnan(spoiled(np.nan)), 1e300, X.astype(float)), MEANS),
    "copies of a far row": (spoiled(1000.1, 60), MEANS),
    "constant columns": (np.where(np.arange(DIM) < 6, X, 7.3), np.where(np.arange(DIM) < 6, MEANS, 7.3)),
    "repeated rows": (np.repeat(X[:500], 4, 0), own_means(X[:500], DATA.labels[:500])),
    "integers": (np.round(X).astype(np.int8), MEANS),
    "bfloat16": (jnp.asarray(X, jnp.bfloat16), MEANS),
    "float64": (X.astype(float), MEANS),
    "lists": (X.tolist(), MEANS),
    "list of rows": (list(X), MEANS),
    "data frame": (pd.DataFrame(X), MEANS),
    "data frame with gaps": (pd.DataFrame(spoiled(np.nan)).astype("Float64"), MEANS),
    "masked": (np.ma.masked_equal(spoiled(0.0), 0.0), MEANS),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert_all_find(*FORMS[form])


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.floats(-25, 25), st.floats(0, 1e4))
def test_shift_scale_rotation_and_row_order(seed, log_unit, offset):
    rng, unit = np.random.default_rng(seed), 10.0**log_unit
    rotation = np.linalg.qr(rng.standard_normal((DIM, DIM)))[0]
    x, means = (unit * (rows @ rotation + offset) for rows in (rng.permutation(X), MEANS))
    assert_all_find(x.astype(np.float32), means, unit)


def test_a_far_majority_costs_no_precision():
    x = X.copy()
    x[DATA.labels == 0] = x[DATA.labels == 0] * 1e5 + 1e9
    for estimator in (jaxld.list_decode, jaxld.learn_mixture):
        assert gaps(MEANS[1:], estimator(x, ALPHA, key=KEY)).min(1).max() < 0.05


def test_a_single_column_of_tied_values():
    rng = np.random.default_rng(0)
    x = np.round(np.concatenate([2 * rng.standard_normal(1400), 30 + 2 * rng.standard_normal(600)]))
    fit = jaxld.learn_mixture(x, ALPHA, key=KEY)
    np.testing.assert_allclose(fit.means, [[x[:1400].mean()], [x[1400:].mean()]], atol=0.05)
    assert fit.predict([0, 31, 100]).tolist() == [0, 1, -1]
    assert gaps([x[1400:].mean()], jaxld.list_decode(x, ALPHA, key=KEY)).min() < 0.05
    np.testing.assert_allclose(jaxld.robust_mean(x, 0.3, key=KEY).mean, [x[:1400].mean()], atol=0.2)


@pytest.mark.parametrize("value", [0.0, 2.5, -1e20])
@pytest.mark.parametrize("rows", [ROWS, 100])
def test_identical_rows(value, rows):
    x = np.full((rows, DIM), value, np.float32)
    results = [
        estimator(x, ALPHA, key=KEY) for estimator in (jaxld.list_decode, jaxld.learn_mixture, jaxld.robust_mean)
    ]
    assert all(result.ok for result in results)
    np.testing.assert_allclose([*results[0].means, *results[1].means, results[2].mean], x[:3], rtol=1e-6)


def test_rows_that_are_all_unusable_are_reported():
    for estimator in (jaxld.list_decode, jaxld.learn_mixture, jaxld.robust_mean):
        with pytest.warns(RuntimeWarning):
            assert not estimator(np.full((ROWS, DIM), np.nan, np.float32), ALPHA, key=KEY).ok


def test_an_empty_column_is_named():
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(f=np.nan)
    for estimator in (jaxld.list_decode, jaxld.learn_mixture, jaxld.robust_mean):
        for x, name in ((frame, "'f'"), (frame.to_numpy(), "5")):
            with pytest.warns(RuntimeWarning, match=f"Column {name} is missing in 100%"):
                assert estimator(x, ALPHA, key=KEY).status is jaxld.Status.MISSING_VALUES


@pytest.mark.parametrize("sigma", [1.0, None])
@pytest.mark.parametrize(("count", "size"), [(220, 1e-20), (800, 1e-20), (800, 1e-35), (800, 1e14)])
def test_junk_does_not_set_the_unit(count, size, sigma):
    x = in_a_row(np.random.default_rng(0), (ROWS - count, 10, 1), (count, 0, size))
    truth, listed = x[:-count].mean(0), jaxld.list_decode(x, ALPHA, sigma=sigma, key=KEY)
    mean = jaxld.robust_mean(x, 0.41, sigma=sigma, key=KEY)
    assert listed.ok and gaps(truth, listed).min() < 0.05 and mean.ok and np.linalg.norm(mean.mean - truth) < 0.05
    assert sigma is None or np.all(listed.sigmas == sigma)


@pytest.mark.parametrize("sigma", [1.0, None])
def test_rows_too_large_to_search_are_reported_if_they_could_be_the_real_ones(sigma):
    x = in_a_row(np.random.default_rng(0), (1700, 10, 1), (300, 1e30, 1))
    with pytest.warns(RuntimeWarning, match="too large"):
        listed = jaxld.list_decode(x, ALPHA, sigma=sigma, key=KEY)
    assert gaps(x[:1700].mean(0), listed).min() < 0.05 and np.isinf(listed.radii).all()
    assert jaxld.robust_mean(x, 0.2, sigma=sigma, key=KEY).ok


@pytest.mark.parametrize("size", [1e-36, 1e36, 3e38])
def test_weights_of_any_size_on_the_device(size):
    assert_all_find(X, MEANS, sample_weight=jnp.full(ROWS, size))


def test_zero_weight_is_absent_and_weights_are_relative():
    x, absent = X.copy(), np.arange(ROWS) % 2 == 0
    x[absent] = 1e6
    assert_all_find(x, own_means(X[~absent], DATA.labels[~absent]), sample_weight=1e-20 * ~absent)


def test_weights_enter_means_and_shares():
    weight = np.exp(0.3 * (X - MEANS[DATA.labels])[:, 0]) * (1 + DATA.labels)
    means = [np.average(X[DATA.labels == j], 0, weight[DATA.labels == j]) for j in range(3)]
    fit = jaxld.learn_mixture(X, ALPHA, key=KEY, sample_weight=weight)
    distances = gaps(means, fit)
    assert distances.min(1).max() < 0.02 and gaps(MEANS, fit).min() > 0.2
    np.testing.assert_allclose(
        fit.weights[distances.argmin(1)], np.bincount(DATA.labels, weight) / weight.sum(), atol=2e-3
    )


UNEVEN = {
    "bootstrap": lambda rng: rng.exponential(size=ROWS),
    "heavy tail": lambda rng: 1 + rng.pareto(1.5, ROWS),
    "counts": lambda rng: np.minimum(rng.zipf(2, ROWS), 300),
    "three giants": lambda rng: np.where(rng.permutation(ROWS) < 3, 100, 1),
}


@pytest.mark.parametrize("kind", UNEVEN)
@pytest.mark.parametrize("seed", range(4))
def test_a_heavy_row_is_not_a_group(kind, seed):
    weight = UNEVEN[kind](np.random.default_rng(seed))
    means = [np.average(X[DATA.labels == j], 0, weight[DATA.labels == j]) for j in range(3)]
    fit = jaxld.learn_mixture(X, 0.05, key=KEY, sample_weight=weight)
    assert len(fit.weights) == 3 and gaps(means, fit).min(1).max() < 0.05 and fit.outlier_fraction < 0.02


def test_a_group_that_is_heavy_only_through_a_few_rows_is_found():
    weight = np.where(DATA.labels == 2, 0.2, 1)
    weight[np.flatnonzero(DATA.labels == 2)[:8]] = 30
    mean = np.average(X[DATA.labels == 2], 0, weight[DATA.labels == 2])
    for estimator in (jaxld.learn_mixture, jaxld.list_decode):
        assert gaps(mean, estimator(X, ALPHA, key=KEY, sample_weight=weight)).min() < 0.05


def test_pytrees_with_far_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x = np.repeat(rng.standard_normal((3, 30_000), np.float32), [36, 14, 10], 0) + rng.standard_normal(
        (60, 30_000), np.float32
    )
    x[50:] *= 100
    tree = {"bias": x[:, 0], "layers": [x[:, 1:].reshape(60, 29_999, 1)]}

    def flat(mean):
        return np.concatenate([mean["bias"][..., None], mean["layers"][0][..., 0]], -1)

    np.testing.assert_allclose(flat(jaxld.robust_mean(tree, 0.4, key=KEY).mean), x[:36].mean(0), atol=1e-3)
    result = jaxld.list_decode(tree, 0.2, key=KEY)
    chosen = result.select(jax.tree.map(lambda leaf: leaf[36:38], tree))
    np.testing.assert_allclose(flat(result.means)[chosen], x[36:50].mean(0), atol=1e-3)
    np.testing.assert_allclose(flat(jaxld.learn_mixture(tree, 0.2, key=KEY).means)[0], x[:36].mean(0), atol=1e-3)


def test_the_callers_array_is_not_modified():
    x = spoiled(np.nan)
    assert_all_find(x, MEANS)
    np.testing.assert_array_equal(x, spoiled(np.nan))


@pytest.mark.parametrize("estimator", [jaxld.list_decode, jaxld.learn_mixture, jaxld.robust_mean])
@pytest.mark.parametrize(
    "x", [X.astype(float) + 1e9, (100 * X).astype(np.int64) + 10**12, X.astype(float) * 1e60, X.astype(float) * 1e-60]
)
def test_detail_beyond_float32_is_refused(estimator, x):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        estimator(x, ALPHA, key=KEY)


def test_float64_when_enabled():
    code = """
import numpy as np, jaxld, common
data = common.mixture()
x, means = data.x.astype(float) + 1e9, common.own_means(data.x, data.labels) + 1e9
for estimator in (jaxld.list_decode, jaxld.learn_mixture):
    result = estimator(x, 0.1, key=common.KEY)
    print(result.means.dtype, common.gaps(means, result).min(1).max() < 0.05)
mean = jaxld.robust_mean(x, 0.45, key=common.KEY).mean
print(mean.dtype, np.linalg.norm(mean - means[0]) < 0.15)
"""
    assert output_of(start_python(code, JAX_ENABLE_X64="1")).splitlines() == ["float64 True"] * 3


@pytest.mark.parametrize(
    ("estimator", "changes", "named"),
    [
        (jaxld.list_decode, {"share": 20}, "alpha"),
        (jaxld.list_decode, {"share": 1e-9}, "alpha"),
        (jaxld.list_decode, {"sigma": 0}, "sigma"),
        (jaxld.list_decode, {"sigma": [1, 2]}, "sigma"),
        (jaxld.list_decode, {"degree": 5, "x": np.ones((500, 300))}, "degree.*limit is 2"),
        (jaxld.list_decode, {"size": 0}, "size"),
        (jaxld.list_decode, {"size": 10**6}, "size.*100,000"),
        (jaxld.learn_mixture, {"size": 10**6}, "size.*100,000"),
        (jaxld.list_decode, {"tails": "light"}, "tails"),
        (jaxld.list_decode, {"failure_probability": 0}, "failure_probability"),
        (jaxld.learn_mixture, {"share": np.nan}, "min_weight"),
        (jaxld.learn_mixture, {"num_components": 2.5}, "num_components"),
        (jaxld.learn_mixture, {"num_components": 5000}, "num_components"),
        (jaxld.learn_mixture, {"num_components": 4097, "x": np.ones((5000, 2))}, "num_components.*4,096"),
        (jaxld.robust_mean, {"share": 0.5}, "eps"),
        (jaxld.robust_mean, {"sample_weight": np.ones(7)}, "sample_weight"),
        (jaxld.robust_mean, {"sample_weight": -np.ones(ROWS)}, "sample_weight"),
        (jaxld.robust_mean, {"x": np.ones((0, 3))}, "shape"),
        (jaxld.robust_mean, {"x": 3.0}, "shape"),
        (jaxld.robust_mean, {"x": [[1, 2], [3]]}, "shape"),
        (jaxld.robust_mean, {"x": (np.ones(3), np.ones(4))}, "leading axis"),
        (jaxld.robust_mean, {"x": pd.DataFrame({"name": ["a", "b"]})}, "numbers"),
        (jaxld.robust_mean, {"x": tuple(X[:10])}, "tuple"),
        (jaxld.robust_mean, {"x": tuple(X[:10].tolist())}, "tuple"),
        (jaxld.robust_mean, {"x": tuple(X[:10].reshape(10, 2, 4))}, "tuple"),
        (jaxld.robust_mean, {"x": {"a": BCOO.fromdense(X)}}, "sparse"),
        (jaxld.robust_mean, {"x": X * 1j}, "real"),
    ],
)
def test_bad_arguments_are_named(estimator, changes, named):
    call = {"x": X, "share": ALPHA, "key": KEY} | changes
    with pytest.raises(ValueError, match=named):
        estimator(call.pop("x"), call.pop("share"), **call)


def test_results_reload_in_a_new_process(tmp_path):
    results = {
        "Candidates": jaxld.list_decode(X, ALPHA, sigma=1.0, key=KEY),
        "Mixture": jaxld.learn_mixture(X, ALPHA, key=KEY),
        "RobustMean": jaxld.robust_mean(X, 0.45, key=KEY),
    }
    for name, result in results.items():
        np.savez(tmp_path / name, **result.to_dict())
    code = """
import sys, numpy as np, jaxld, common
names, x = ("Candidates", "Mixture", "RobustMean"), common.mixture().x
results = [getattr(jaxld, name)(**np.load(f"{sys.argv[1]}/{name}.npz")) for name in names]
print(*results, results[0].inliers(x).sum(1), results[1].predict(x)[:20], sep="\\n")
"""
    expected = [*results.values(), results["Candidates"].inliers(X).sum(1), results["Mixture"].predict(X)[:20]]
    assert output_of(start_python(code, tmp_path)).strip() == "\n".join(map(str, expected))
