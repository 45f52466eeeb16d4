import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from common import KEY, ROOT, output_of, start_python

from jaxld.optax import robust_aggregate
from jaxld.workers import products

WORKERS, DIM = 50, 200
TRUTH = np.full(DIM, 0.3, np.float32)
ATTACKS = {
    "flip": lambda g, bad: -4 * g[np.arange(bad) % len(g)],
    "little": lambda g, bad: np.tile(g.mean(0) - 1.5 * g.std(0), (bad, 1)),
    "quiet copies": lambda g, bad: np.tile(g.mean(0) - 0.2, (bad, 1)),
    "shifted clones": lambda g, bad: g[np.arange(bad) % len(g)] - 1,
    "nan": lambda g, bad: np.full((bad, DIM), np.nan),
    "huge": lambda g, bad: g[np.arange(bad) % len(g)] * np.geomspace(1e3, 1e36, bad)[:, None],
}
AGGREGATORS = {bad: robust_aggregate(bad / WORKERS, key=KEY, workers=WORKERS) for bad in (0, 10, 30)}


def score(gradient):
    return jnp.sum((gradient - TRUTH) ** 2)


@jax.jit(static_argnums=0)
def run(bad, sent):
    """The updates and the weights of each step."""

    def step(state, gradients):
        update, state = AGGREGATORS[bad].update(gradients, state, score=score)
        return state, (update, state.weights)

    return jax.lax.scan(step, AGGREGATORS[bad].init(None), sent)[1]


def steps(attack, bad):
    honest = TRUTH + np.random.default_rng(0).standard_normal((20, WORKERS - bad, DIM))
    return np.float32([np.concatenate([g, attack(g, bad)]) for g in honest])


@pytest.mark.parametrize("bad", [10, 30])
@pytest.mark.parametrize("attack", ATTACKS)
def test_the_update_is_near_the_truth_and_is_the_weights_average(attack, bad):
    sent = steps(ATTACKS[attack], bad)
    updates, weights = map(np.asarray, run(bad, sent))
    assert weights[:, -bad:].sum(1).max() < 0.11 and weights[:, -bad:].sum(1).mean() < 0.02
    assert np.linalg.norm(updates - TRUTH, axis=1).mean() < 1.3 * np.sqrt(DIM / (WORKERS - bad))
    np.testing.assert_allclose(updates, np.einsum("sw,swd->sd", weights, np.nan_to_num(sent)), atol=1e-5)


def test_without_dishonest_workers_it_is_the_mean():
    sent = steps(ATTACKS["flip"], 10)
    np.testing.assert_allclose(run(0, sent)[0], sent.mean(1), atol=1e-5)


@pytest.mark.parametrize("bad", [10, 30])
def test_workers_who_have_earned_trust_cannot_cash_it_in(bad):
    sent = steps(lambda g, bad: TRUTH + np.random.default_rng(int(1e6 * g[0, 0] ** 2)).normal(size=(bad, DIM)), bad)
    sent[-1, -bad:] = -1e6
    assert np.linalg.norm(run(bad, sent)[0][-1] - TRUTH) < 3 * np.sqrt(DIM)


@pytest.mark.parametrize("bad", [10, 30])
@pytest.mark.parametrize("noise", [0, 5])
def test_honest_workers_may_be_exact_copies(bad, noise):
    sent = np.tile(TRUTH, (20, WORKERS, 1))
    sent[:, -bad:] = -2 * TRUTH + noise * np.random.default_rng(0).standard_normal((20, bad, DIM))
    assert np.linalg.norm(run(bad, sent)[0] - TRUTH[None], axis=1).max() < 0.05 * np.linalg.norm(TRUTH)


def test_a_small_shift_shows_more_over_many_steps_than_at_one():
    sent = TRUTH + np.random.default_rng(0).standard_normal((20, WORKERS, DIM), np.float32)
    sent[:, -10:] -= 0.5
    remembered, afresh = run(10, sent)[1][-5:], jax.vmap(lambda one: run(10, one[None])[1][0])(sent[-5:])
    assert remembered[:, -10:].mean() < 0.7 * afresh[:, -10:].mean() and remembered[:, -10:].sum(1).mean() < 0.06


@pytest.mark.parametrize("bad", [10, 30])
@pytest.mark.parametrize("value", [0, np.nan])
def test_nothing_usable_gives_no_update_and_leaves_the_state_sound(bad, value):
    sent = steps(ATTACKS["flip"], bad)
    sent[:2] = value
    updates = np.asarray(run(bad, sent)[0])
    assert not updates[:2].any() and np.linalg.norm(updates[-1] - TRUTH) < 5


@pytest.mark.parametrize(("bad", "present"), [(10, 30), (10, 10), (30, 25)])
@pytest.mark.parametrize("factor", [-4, -1000])
def test_the_bad_share_is_of_the_workers_who_are_present(bad, present, factor):
    rng, liars = np.random.default_rng(0), present * bad // WORKERS
    sent = TRUTH + rng.standard_normal((20, WORKERS, DIM), np.float32)
    sent[:, :bad] *= factor
    for gradients in sent:
        gradients[rng.permutation(bad)[liars:]] = np.nan
        gradients[bad + rng.permutation(WORKERS - bad)[present - liars :]] = np.nan
    errors = np.linalg.norm(run(bad, sent)[0] - TRUTH[None], axis=1)
    assert errors.mean() < 1.3 * np.sqrt(DIM / (present - liars))


@pytest.mark.parametrize(("tiny", "liars"), [([5], 1), ([0], 1), ([3, 4, 5], 1), ([5], 1e-8)])
def test_tiny_steps_do_not_stall_the_next(tiny, liars):
    sent = steps(lambda g, bad: liars * ATTACKS["flip"](g, bad), 30)
    sent[tiny] *= 1e-8
    assert np.asarray(run(30, sent)[0])[tiny[-1] + 1 :].mean(1).min() > 0.5 * TRUTH[0]


@pytest.mark.parametrize(("share", "liars", "workers"), [(0.33, 1, 3), (0.4, 2, 5), (0.4, 20, 50)])
def test_nearly_half_may_lie_and_change_places(share, liars, workers):
    rng, aggregator = np.random.default_rng(0), robust_aggregate(share, key=KEY, workers=workers)
    sent = 1 + rng.standard_normal((20, workers, DIM), np.float32)
    sent[:, :liars] *= -1
    shuffled = np.array([rng.permutation(gradients) for gradients in sent])
    train = jax.jit(lambda sent: jax.lax.scan(lambda s, g: aggregator.update(g, s)[::-1], aggregator.init(None), sent))
    assert train(sent)[1].mean() > 0.95 and train(shuffled)[1].mean() > 0.8  # the plain mean is 0.2 or 0.33


def test_a_gradient_without_a_worker_axis_is_refused_by_the_shapes_that_init_saw():
    aggregator = robust_aggregate(0.2, key=KEY)
    state = aggregator.init({"w": np.ones((4, 3))})
    with pytest.raises(ValueError, match="leading axis"):
        aggregator.update({"w": np.ones((4, 3))}, state)


def test_a_stored_state_opens_and_training_continues():
    saved = list(np.load(ROOT / "tests" / "stored" / "format_2" / "AggregateState.npz").values())
    aggregator = robust_aggregate(0.2, key=KEY, workers=10)
    blank, structure = jax.tree.flatten(aggregator.init(TRUTH))
    assert [(leaf.shape, leaf.dtype) for leaf in blank] == [(leaf.shape, leaf.dtype) for leaf in saved]
    sent = 1 + np.random.default_rng(0).standard_normal((5, 10, DIM), np.float32)
    sent[:, :2] *= -4
    updates = jax.lax.scan(lambda state, g: aggregator.update(g, state)[::-1], structure.unflatten(saved), sent)[1]
    np.testing.assert_allclose(updates.mean(1), sent[:, 2:].mean((1, 2)), atol=0.1)


def test_a_pytree_of_bfloat16_in_blocks_in_a_chain(monkeypatch):
    monkeypatch.setattr(products, "BLOCK", 64 * WORKERS)
    sent = jnp.asarray(steps(ATTACKS["flip"], 10)[0], jnp.bfloat16)
    gradients = {"w": sent[:, 1:].reshape(WORKERS, 1, -1), "b": sent[:, 0].astype(float)}
    parameters = jax.tree.map(lambda leaf: leaf[0], gradients)
    optimiser = optax.chain(robust_aggregate(0.2, key=KEY), optax.sgd(1.0))
    update, state = jax.jit(optimiser.update)(gradients, optimiser.init(parameters), parameters)
    assert (
        jax.tree.map(jax.typeof, update) == jax.tree.map(jax.typeof, parameters) and state[0].weights[-10:].sum() < 0.03
    )
    expected = np.asarray(state[0].weights) @ np.float32(sent)
    np.testing.assert_allclose(np.append(update["b"], np.float32(update["w"])), -expected, atol=0.01)


@pytest.mark.parametrize("share", [0.2, 0.6])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ten_million_parameters_need_less_than_another_copy(share, dtype):
    aggregator, gradients = robust_aggregate(share, key=KEY), jax.ShapeDtypeStruct((WORKERS, 10_000, 1000), dtype)
    update = jax.jit(lambda g: aggregator.update(g, aggregator.init(None), score=lambda g: jnp.sum(jnp.tanh(g))))
    memory = update.lower(gradients).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < memory.argument_size_in_bytes


def test_mistakes_are_named():
    def update(share, gradients, parameters=None, **options):
        aggregator = robust_aggregate(share, key=KEY, **options)
        aggregator.update(gradients, aggregator.init(parameters), parameters)

    for message, arguments, options in [
        ("score=", (0.5, np.ones((4, 3))), {}),
        ("bad_share", (1.0, np.ones((4, 3))), {}),
        ("leading axis", (0.2, np.ones((4, 3)), np.ones((4, 3))), {}),
        ("leading axis", (0.2, {"a": np.ones((4, 3)), "b": np.ones(3)}), {}),
        ("state has 5", (0.2, np.ones((4, 3))), {"workers": 5}),
        ("at most 4,096", (0.2, np.ones((5000, 3))), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            update(*arguments, **options)


def test_gradients_sharded_by_worker():
    code = """
import jax, numpy as np, jaxld.optax
sent = np.random.default_rng(0).standard_normal((48, 100), np.float32) + 1
sent[:8] *= -4
for share in (0.2, 0.6):
    aggregator = jaxld.optax.robust_aggregate(share, key=jax.random.key(0))
    update = jax.jit(lambda g: aggregator.update(g, aggregator.init(None), score=lambda g: ((g - 1) ** 2).sum())[0])
    for mesh in (jax.sharding.Mesh(jax.devices(), ("workers",)), jax.make_mesh((4,), ("workers",))):
        print(np.abs(np.asarray(update(jax.device_put(sent, jax.NamedSharding(mesh, jax.P("workers"))))) - 1).mean())
"""
    errors = np.float32(output_of(start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")).split())
    assert len(errors) == 4 and errors.max() < 0.25  # the plain mean is 0.8 off
