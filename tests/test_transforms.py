"""The estimators inside a caller's jit, vmap, scan and grad."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import ALPHA, DIM, KEY, ROWS, corrupted, gaps, mixture, own_means, radius_holds

import jaxld
from jaxld import Status
from jaxld._core.keys import own_key
from jaxld._core.stage import stage

CALLS = {
    "list_decode": lambda x, **options: jaxld.list_decode(x, ALPHA, size=8, key=KEY, **options),
    "learn_mixture": lambda x, **options: jaxld.learn_mixture(x, ALPHA, size=8, key=KEY, **options),
    "robust_mean": lambda x, **options: jaxld.robust_mean(x, 0.45, key=KEY, **options),
}


def first_mean(result):
    return result.mean if isinstance(result, jaxld.RobustMean) else result.means[0]


@pytest.mark.parametrize("name", CALLS)
def test_vmap_inside_scan_inside_jit_with_traced_sigma_and_weights(name):
    problems = [mixture(seed, junk=0.05) for seed in range(4)]
    x, sigma = np.stack([p.x for p in problems]).reshape(2, 2, ROWS, DIM), np.float32([[1, 1], [1, -1]])
    batched = jax.vmap(lambda x, sigma, weight: CALLS[name](x, sigma=sigma, sample_weight=weight))
    results = jax.jit(lambda *inputs: jax.lax.map(lambda batch: batched(*batch), inputs))(
        x, sigma, np.ones(x.shape[:3])
    )
    assert results.ok.tolist() == [[True, True], [True, False]] and results.status[1, 1] == Status.BAD_ARGUMENT
    for i, problem in enumerate(problems[:3]):
        result = jax.tree.map(lambda field, i=i: field[i // 2, i % 2], results)
        assert np.linalg.norm(first_mean(result) - own_means(problem.x, problem.labels)[0]) < 0.1


@pytest.mark.parametrize("sigma", [1.0, None])
def test_vmap_over_keys_alone(sigma):
    data = mixture()
    results = jax.vmap(lambda key: jaxld.list_decode(data.x, ALPHA, sigma=sigma, size=8, key=key))(
        jax.random.split(KEY)
    )
    assert results.ok.all() and np.linalg.norm(results.means[:, 0] - data.model.means[:1], axis=1).max() < 0.3


def test_no_draw_shares_a_key_with_the_callers_own():
    """Rows that were made from a split of the caller's key must be independent of the probes."""
    ours = [jax.random.fold_in(own_key(KEY), number) for number in range(64)]
    theirs = [KEY, *jax.random.split(KEY, 64)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in [*ours, *theirs]}) == 129


@pytest.mark.parametrize("attack", ["far_junk", "line"])
def test_the_compiled_driver_gives_the_worklists_answer(attack):
    x = corrupted(attack).x
    natural, padded = (jaxld.list_decode(x, ALPHA, sigma=1.0, size=size, key=KEY) for size in (None, 20))
    length = len(natural.valid)
    assert padded.valid.tolist() == [True] * length + [False] * (20 - length)
    np.testing.assert_allclose(padded.means[:length], natural.means, atol=1e-3)
    np.testing.assert_allclose(padded.radii[:length], natural.radii, rtol=1e-3)
    assert np.all(padded.means[length:] == padded.means[:1]) and not padded.support[length:].any()


def test_a_list_that_does_not_fit_is_not_ok_and_its_radii_still_hold():
    data = mixture()
    with pytest.warns(RuntimeWarning, match="Raise size"):
        listed = jaxld.list_decode(data.x, ALPHA, sigma=1.0, size=1, key=KEY)
    assert listed.status is Status.SIZE_TOO_SMALL and radius_holds(data.model.means, listed)
    with pytest.warns(RuntimeWarning, match="Raise size"):
        assert gaps(data.model.means[0], jaxld.learn_mixture(data.x, ALPHA, size=1, key=KEY)) < 0.3


@pytest.mark.parametrize("estimator", [jaxld.list_decode, jaxld.learn_mixture])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_missing_size_is_explained(estimator, transform):
    with pytest.raises(ValueError, match="size="):
        transform(lambda x: estimator(x, ALPHA, key=KEY))(np.ones((2, 50, 2), np.float32))


def messy():
    data = mixture(junk=0.05, separation=16)  # so that no row is on the edge of a selection
    x, junk = data.x.copy(), data.labels < 0
    x[np.flatnonzero(junk)[:3]] = np.float32([[np.nan], [np.inf], [1e30]])
    real = np.flatnonzero(data.labels == 0)
    x[real[:5]] = x[real[5]]
    return x, junk, real


@pytest.mark.parametrize("name", CALLS)
def test_derivatives(name):
    x, junk, real = messy()

    def outputs(x):
        result = CALLS[name](x)
        if name == "learn_mixture":
            return jnp.stack([result.means[0, 0], result.sigmas[0], result.log_prob(x[real[:50]]).mean()])
        return jnp.stack([first_mean(result)[0], result.spreads[0] if name == "list_decode" else result.sigma])

    jacobian = np.asarray(jax.jacrev(outputs)(x))
    assert np.isfinite(jacobian).all() and not jacobian[:, junk].any()
    np.testing.assert_allclose(jacobian[0].sum(0), np.eye(DIM)[0], atol=1e-4)
    # Moving and stretching all the rows together leaves the selection as it is.
    tangent = np.where(junk[:, None], 0, 0.5 * x + 1).astype(np.float32)
    forward = jax.jvp(outputs, (x,), (tangent,))[1]
    np.testing.assert_allclose(forward, np.sum(jacobian * tangent, axis=(1, 2)), rtol=1e-3, atol=1e-3)
    # The step is long, since rounding changes the search's path a little, and a short step would magnify that.
    difference = (outputs(x + 0.1 * tangent) - outputs(x - 0.1 * tangent)) / 0.2
    np.testing.assert_allclose(forward, difference, rtol=0.02, atol=0.01)


def test_a_leafs_own_mean_is_differentiated_as_an_average_even_without_size():
    x, junk, _ = messy()
    gradient = jax.grad(lambda x: jaxld.list_decode(x, ALPHA, sigma=1.0, polish=False, key=KEY).means[0, 0])(x)
    mean = jaxld.list_decode(x, ALPHA, sigma=1.0, polish=False, key=KEY).means[0]
    used = np.asarray(gradient[:, 0] > 0)
    np.testing.assert_allclose(gradient[used, 0], 1 / used.sum(), rtol=1e-4)
    np.testing.assert_allclose(x[used].mean(0), mean, atol=1e-4)


def test_an_accelerators_path_finds_the_same_groups(as_on_an_accelerator):
    data = mixture(junk=0.1)
    result = jaxld.list_decode(data.x, ALPHA, key=KEY)
    assert gaps(own_means(data.x, data.labels), result).min(1).max() < 0.05 and radius_holds(data.model.means, result)


@pytest.mark.parametrize("name", CALLS)
def test_programs_lower_for_accelerators_with_precision_and_order_pinned_and_no_key_reused(name):
    options = {} if name == "robust_mean" else {"degree": 3}
    call = jax.jit(lambda x: first_mean(CALLS[name](x, **options)))
    with jax.debug_key_reuse(True):
        exported = jax.export.export(call, platforms=["cuda", "tpu"])(jax.ShapeDtypeStruct((ROWS, 40), jnp.float32))
    text = exported.mlir_module()
    products = [line for line in re.findall(r"stablehlo\.dot_general.*", text) if "xf32>" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search(r'stablehlo\.scatter".*\n.*\n.*stablehlo\.add.*f32', text)
    assert "_callback" not in text and "xf64>" not in text


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU uses LAPACK")
@pytest.mark.parametrize("name", ["list_decode", "robust_mean"])
def test_lapack_never_gets_a_batch(name):
    """Sharing one out can hang jaxlib's thread pool, most readily with several CPU devices."""
    call = jax.jit(jax.vmap(lambda x: first_mean(CALLS[name](x))))
    text = call.lower(jax.ShapeDtypeStruct((2, ROWS, DIM), jnp.float32)).as_text()
    assert set(re.findall(r'@lapack.*num_batch_dims = "(\d)"', text)) == {"0"}


@pytest.mark.parametrize("name", CALLS)
def test_inside_shard_map_results_are_each_devices_own(name):
    """Only traced, but for the estimator that is quick to compile."""
    mesh, data = jax.sharding.Mesh(jax.devices()[:1], ("d",)), mixture()

    def fit(x):
        mean = first_mean(CALLS[name](x, sigma=1.0))
        assert jax.typeof(mean).manual_axis_type.varying == {"d"}
        return mean

    call, x = jax.shard_map(fit, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")), jnp.asarray(data.x)
    assert jax.eval_shape(call, x).shape == (DIM,)
    if name == "robust_mean":
        with jax.transfer_guard_device_to_host("disallow"):
            mean = jax.jit(call)(x)
        np.testing.assert_allclose(call(x), mean, atol=1e-5)
        assert np.linalg.norm(mean - np.float32(own_means(data.x, data.labels)[0])) < 0.1


def test_new_data_of_the_same_shape_compiles_nothing_large_and_settings_stay(caplog):
    settings = dict(jax.config.values)
    for estimator in (jaxld.list_decode, jaxld.learn_mixture):
        estimator(mixture(0).x, ALPHA, key=KEY)
        x = mixture(1, components=4, weights=None).x
        caplog.clear()
        with jax.log_compiles():
            estimator(x, ALPHA, key=jax.random.key(1))
        assert caplog.text.count("Compiling") <= 1
    assert dict(jax.config.values) == settings


def test_programs_are_released_when_too_many_shapes_come():
    double, client = stage(keep=4)(lambda x: 2 * x), jax.devices()[0].client
    gc.collect()
    before = len(client.live_executables())
    for length in range(1, 21):
        assert np.asarray(double(np.ones(length))).sum() == 2 * length
    gc.collect()
    assert len(client.live_executables()) - before <= 4
