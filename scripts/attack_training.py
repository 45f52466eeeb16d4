"""Test accuracy on digits under each attack and aggregator: `python scripts/attack_training.py [seeds]`."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

from jaxld.optax import robust_aggregate

WORKERS, STEPS, RATE, BATCH, HIDDEN = 50, 150, 0.5, 32, 32
ENDS = np.cumsum([64 * HIDDEN, HIDDEN, HIDDEN * 10, 10])
STRENGTHS = (0.25, 0.5, 1, 2)  # among which the adaptive attack picks, at every step


def logits(parameters: Array, x: Array) -> Array:
    first, bias, second, last = jnp.split(parameters, ENDS[:-1])
    return jax.nn.relu(x @ first.reshape(64, HIDDEN) + bias) @ second.reshape(HIDDEN, 10) + last


def loss(parameters: Array, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(parameters, x), y).mean()


# What the dishonest workers send, given the honest gradients g, one of those for each of them, and the step.
ATTACKS = {
    "none": lambda g, own, step: own,
    "sign flip": lambda g, own, step: -4 * own,
    "quiet sign flip": lambda g, own, step: -own,
    "little is enough": lambda g, own, step: 0 * own + g.mean(0) - 1.5 * g.std(0),
    "inner product": lambda g, own, step: 0 * own - 2 * g.mean(0),
    "mimic": lambda g, own, step: 0 * own + g[0],
    "shifted clones": lambda g, own, step: own - g.std(0),
    "reversed clones": lambda g, own, step: own - 4 * g.mean(0),
    "sleepers": lambda g, own, step: jnp.where(step % 20 == 19, -100 * own, own),
}


def stateless(rule: Callable[..., Array]) -> optax.GradientTransformationExtraArgs:
    def update(g: Array, state: Any, _: Any, score: Any) -> tuple[Array, Any]:
        return rule(g, score), state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


def aggregators(bad: int, seed: int) -> dict[str, optax.GradientTransformationExtraArgs]:
    trim = min(bad, WORKERS // 2 - 1)

    def krum(g: Array, _: Any) -> Array:
        lengths = jnp.sum(g * g, axis=1)
        nearest = jnp.sort(lengths[:, None] + lengths - 2 * g @ g.T)[:, : WORKERS - bad - 1]
        return g[jnp.argmin(nearest.sum(1))]

    def geometric_median(g: Array, _: Any) -> Array:
        def pull(_: Array, centre: Array) -> Array:
            return jnp.average(g, 0, 1 / jnp.maximum(jnp.linalg.norm(g - centre, axis=1), 1e-6))

        return jax.lax.fori_loop(0, 10, pull, g.mean(0))

    def fl_trust(g: Array, score: Any) -> Array:
        own = -jax.grad(score)(jnp.zeros_like(g[0])) / RATE
        directions = g / (jnp.linalg.norm(g, axis=1, keepdims=True) + 1e-12)
        trust = jax.nn.relu(directions @ own)
        return trust @ directions / (trust.sum() + 1e-12) * jnp.linalg.norm(own)

    return {
        "jaxld": robust_aggregate(bad / WORKERS, key=jax.random.key(seed), workers=WORKERS),
        "median": stateless(lambda g, _: jnp.median(g, axis=0)),
        "trimmed mean": stateless(lambda g, _: jnp.sort(g, axis=0)[trim:-trim].mean(0)),
        "Krum": stateless(krum),
        "geometric median": stateless(geometric_median),
        "FLTrust": stateless(fl_trust),
    }


def deal(rng: np.random.Generator, y: np.ndarray, honest: int, alike: bool) -> np.ndarray:
    """Each step's rows for each honest worker. Unlike workers get each class in Dirichlet(0.1) shares."""
    shares = np.full((10, honest), 1 / honest) if alike else rng.dirichlet(np.full(honest, 0.1), 10)
    owner = np.array([rng.choice(honest, p=shares[label]) for label in y])
    held = [np.flatnonzero(owner == worker) for worker in range(honest)]
    return np.stack([rng.choice(rows if len(rows) else rng.choice(len(y), 5), (STEPS, BATCH)) for rows in held], 1)


def accuracies(aggregator: optax.GradientTransformationExtraArgs, bad: int, seed: int) -> np.ndarray:
    """Over the last ten steps, for like and then unlike workers, under each attack and last the adaptive one."""
    rng, digits = np.random.default_rng(seed), load_digits()
    order = rng.permutation(len(digits.target))
    (x_test, x), (y_test, y) = (
        jnp.split(jnp.asarray(each[order]), [450]) for each in (digits.data / 16, digits.target)
    )
    trusted = np.concatenate([np.flatnonzero(y == label)[:2] for label in range(10)])

    def step(carry: tuple[Array, Any], inputs: tuple[Array, Array, Array]) -> tuple[tuple[Array, Any], Array]:
        (parameters, state), (rows, number, attack) = carry, inputs
        g = jax.vmap(jax.grad(loss), (None, 0, 0))(parameters, x[rows], y[rows])
        own = g[jnp.arange(bad) % len(g)]

        def score(gradient: Array) -> Array:
            return loss(parameters - RATE * gradient, x[trusted], y[trusted])

        def aggregate(lies: Array) -> tuple[Array, Any]:
            return aggregator.update(jnp.concatenate([g, lies]), state, parameters, score=score)

        def adaptive(*_: Array) -> Array:
            """It runs the aggregator, state and key included, and sends what moves the update most."""
            centres = [0 * own + g.mean(0), own]
            options = jnp.stack([centre - strength * g.std(0) for centre in centres for strength in STRENGTHS])
            return options[jax.lax.map(lambda lies: jnp.linalg.norm(aggregate(lies)[0] - g.mean(0)), options).argmax()]

        update, state = aggregate(jax.lax.switch(attack, [*ATTACKS.values(), adaptive], g, own, number))
        parameters -= RATE * update
        return (parameters, state), jnp.mean(logits(parameters, x_test).argmax(1) == y_test)

    @jax.jit
    def train(start: Array, rows: Array, attack: int) -> Array:
        inputs = rows, jnp.arange(STEPS), jnp.full(STEPS, attack)
        return jax.lax.scan(step, (start, aggregator.init(start)), inputs)[1][-10:].mean()

    start = np.float32(rng.normal(size=ENDS[-1]) * np.repeat([0.15, 0, 0.2, 0], np.diff(ENDS, prepend=0)))
    dealt = [deal(rng, np.asarray(y), WORKERS - bad, alike) for alike in (True, False)]
    return np.array([[train(start, rows, attack) for attack in range(len(ATTACKS) + 1)] for rows in dealt])


if __name__ == "__main__":
    seeds = range(100, 100 + int(sys.argv[1]) if sys.argv[1:] else 103)
    for bad in (10, 30):
        names = list(aggregators(bad, 0)) if bad < WORKERS / 2 else ["jaxld", "Krum", "geometric median", "FLTrust"]
        runs = [[accuracies(aggregators(bad, seed)[name], bad, seed) for seed in seeds] for name in names]
        table = np.round(100 * np.mean(runs, axis=1)).astype(int)
        print(
            f"\n| {bad} dishonest of {WORKERS} | workers |", " | ".join(names), "|\n" + "|---" * (len(names) + 2) + "|"
        )
        for a, attack in enumerate([*ATTACKS, "adaptive"]):
            for k, kind in enumerate(("like", "unlike")):
                cells = [f"**{cell}**" if cell > table[0, k, a] else str(cell) for cell in table[:, k, a]]
                print("|", " | ".join([attack, kind, *cells]), "|", flush=True)
