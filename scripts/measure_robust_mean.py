"""The figures in docs/robust_mean.md: `python scripts/measure_robust_mean.py`."""

import itertools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.datasets import load_digits

import jaxld

KEY = jax.random.key(0)
DRAWS = 10
CLEAN = {
    "Gaussian": lambda rng, shape: rng.standard_normal(shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape),
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "events at a rate of 2%": lambda rng, shape: rng.random(shape) < 0.02,
    "amounts, half of them zero": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.5),
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print("\n| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|")


def near_junk() -> None:
    """Junk as wide as the inliers, along one direction. Columns are then mixed at random and given unlike units."""
    header("junk's share", "its distance", "robust_mean", "coordinate-wise median", "both, with the junk in one column")
    rng = np.random.default_rng(0)
    for eps, distance in itertools.product((0.1, 0.2, 0.4), (3, 5)):
        errors = []
        for _ in range(DRAWS):
            z, mixing = rng.standard_normal((4000, 32)), rng.standard_normal((32, 32)) * np.geomspace(1e-3, 1e3, 32)
            z[: int(4000 * eps), 0] += distance
            x = np.float32(z @ mixing)
            found = np.linalg.solve(mixing.T, np.transpose([jaxld.robust_mean(x, eps, key=KEY).mean, np.median(x, 0)]))
            unmixed = jaxld.robust_mean(z, eps, key=KEY).mean, np.median(z, 0)
            errors.append([*np.linalg.norm(found, axis=0), *np.linalg.norm(unmixed, axis=1)])
        mean = np.mean(errors, axis=0)
        row(eps, distance, f"{mean[0]:.2f}", f"{mean[1]:.2f}", f"{mean[2]:.2f} against {mean[3]:.2f}")


def clean_rows() -> None:
    """The distance from the plain mean in its standard errors, with eps = 0.1."""
    shapes, rng = [(30, 4), (200, 4), (2000, 8), (4000, 32)], np.random.default_rng(0)

    def shift(x: np.ndarray) -> float:
        standardised = (jaxld.robust_mean(x, 0.1, key=KEY).mean - x.mean(0)) / (x.std(0) + 1e-9)
        return float(np.sqrt(len(x) * np.mean(standardised**2)))

    header("clean rows", *(f"{count:,} × {dim}" for count, dim in shapes))
    for name, draw in CLEAN.items():
        row(name, *(f"{np.mean([shift(np.float32(draw(rng, s))) for _ in range(DRAWS)]):.1f}" for s in shapes))


def plain_mean(z: Array, weight: Array) -> Array:
    return weight @ z / weight.sum()


def trimmed_mean(z: Array, weight: Array) -> Array:
    kept = weight
    for _ in range(3):
        squares = jax.lax.stop_gradient(jnp.sum((z - plain_mean(z, kept)) ** 2, axis=1))
        kept = weight * (squares <= jnp.nanquantile(jnp.where(weight > 0, squares, jnp.nan), 0.65))
    return plain_mean(z, kept)


def robust_mean(z: Array, weight: Array) -> Array:
    return jaxld.robust_mean(z, 0.4, sample_weight=weight, key=KEY).mean


def prototypes(estimator: Callable[[Array, Array], Array], count: int) -> None:
    """The ten digits' means from labels of which 30% are wrong, under jit, vmap and grad."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    x = np.float32(x / x.std())
    truth = np.stack([x[y == label].mean(0) for label in range(10)])
    y = np.where(rng.random(len(y)) < 0.3, (y + rng.integers(1, 10, len(y))) % 10, y)

    def loss(embedding: Array, x: Array, y: Array) -> tuple[Array, Array]:
        z, members = x @ embedding, jax.nn.one_hot(y, 10)
        means = jax.vmap(estimator, (None, 1))(z, members)
        return -jnp.mean(members * jax.nn.log_softmax(-jnp.mean((z[:, None] - means) ** 2, axis=2))), means

    embedding, start = jnp.eye(64), time.perf_counter()
    step = jax.jit(jax.grad(loss, has_aux=True)).lower(embedding, x[:count], y[:count]).compile()
    compiling, errors, times = time.perf_counter() - start, [], []
    for _ in range(50):
        batch, start = rng.choice(len(x), count, replace=False), time.perf_counter()
        means = jax.block_until_ready(step(embedding, x[batch], y[batch]))[1]
        times.append(time.perf_counter() - start)
        errors.append(np.linalg.norm(means - truth, axis=1).mean())
    row(count, estimator.__name__, f"{np.mean(errors):.2f}", f"{compiling:.1f} s", f"{1000 * np.median(times):.1f} ms")


if __name__ == "__main__":
    header("rows", "estimator", "error", "compilation", "step")
    for count, estimator in itertools.product((256, 1024), (plain_mean, trimmed_mean, robust_mean)):
        prototypes(estimator, count)
    near_junk()
    clean_rows()
