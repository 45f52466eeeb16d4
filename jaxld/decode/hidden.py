"""Spherical Gaussians that hide inside the search's components, as real rows do in long, flat or wider junk.

From each of many seeds, EM fits one sphere of weight alpha against a fixed background: the search's own mixture. A
sphere is proposed if it explains the rows far better than chance would allow.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.linalg import Anchored, divide, dot, root, rounding, squared_distances, squared_norm
from jaxld._core.noise import choose
from jaxld._core.rows import Rows
from jaxld._core.shapes import gate
from jaxld._core.stats import effective_count
from jaxld.decode.reduction import Entries
from jaxld.search import HEAVY, Found

SEEDS = 64
NEIGHBOURS = 32  # of a seed, whose mean and spread start its sphere
STEPS = 20
KEPT = 8  # spheres at the most
DISTINCT = 1.5  # sigmas from each better sphere


class _Spheres(NamedTuple):
    centres: Float[Array, "seeds dim"]
    variances: Float[Array, " seeds"]
    log_odds: Float[Array, "seeds rows"]  # against the background, at the last E step


def hidden_spheres(rows: Rows, found: Found, alpha: ArrayLike, key: PRNGKeyArray) -> Entries:
    """The best few. Their means are averages of the searched rows, and their `sigmas` are their own spreads."""
    batch = found.batch
    x, weight, dim = batch.x, batch.weight, batch.frame.dim
    background = found.log_densities() + jnp.log1p(-jnp.minimum(alpha, 0.5))
    seeds = x[choose(weight, SEEDS, key, 2)]
    anchored = Anchored.at(seeds[0], x)

    def variances_of(mean_squares: Array, centres: Array) -> Array:
        own = (mean_squares + rounding(centres) ** 2 + 1e-24) / dim
        return own if batch.sigma is None else jnp.minimum(own, batch.sigma**2)

    def em_step(_: Array, spheres: _Spheres) -> _Spheres:
        centres, variances, _ = spheres
        squares = squared_distances(centres, anchored, 64 * dim * variances)
        heights = jnp.log(alpha) - dim / 2 * jnp.log(2 * math.pi * variances)
        log_odds = heights[:, None] - squares / (2 * variances[:, None]) - background
        members = jax.nn.sigmoid(log_odds) * weight
        shares = divide(members, members.sum(1, keepdims=True))
        return _Spheres(dot(shares, x), variances_of(jnp.sum(shares * squares, axis=1), centres), log_odds)

    nearness = jnp.where(weight > 0, -squared_distances(seeds, anchored), -jnp.inf)
    near = x[jax.lax.top_k(nearness, NEIGHBOURS)[1]]
    centres = near.mean(1)
    start = _Spheres(centres, variances_of(squared_norm(near - centres[:, None]).mean(1), centres), nearness)
    centres, variances, log_odds = jax.lax.fori_loop(0, STEPS, em_step, start)

    # A sphere's gain in log likelihood must pay for its parameters, as in the Bayesian information criterion.
    count, members = effective_count(weight), jax.nn.sigmoid(log_odds) * weight
    gains = count * dot(jax.nn.softplus(log_odds) + jnp.log1p(-jnp.minimum(alpha, 0.5)), weight)
    worthwhile = (gains > (dim + 1) / 2 * jnp.log(count * alpha + 2)) & (members.sum(1) >= HEAVY * alpha)

    def take_best(gains: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.argmax(gains)
        alike = squared_norm(centres - centres[best]) <= DISTINCT**2 * jnp.minimum(variances, variances[best])
        return jnp.where(alike, 0, gains), (best, gains[best] > 0)

    best, valid = jax.lax.scan(take_best, jnp.where(worthwhile, gains, 0), length=KEPT)[1]
    sphere, unsteered = jnp.full(KEPT, -1), jnp.zeros(KEPT, bool)
    means, spreads, support = batch.averages(rows, jax.nn.sigmoid(log_odds[best]))
    sigmas = root(variances[best])
    return Entries(means, sigmas, support, valid, spreads, sigmas * jnp.sqrt(gate(dim)), sphere, unsteered)
