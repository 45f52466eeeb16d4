"""Refine rough hypotheses into spherical Gaussians, by EM against a background.

A leaf of the tree confines a mean only roughly. So each leaf, and each of some random rows, the seeds, starts one
sphere at its own guess of sigma. Each sphere is fitted against the same background, so they are all fitted at once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.linalg import Anchored, dot, rounding_error, safe_divide, squared_distances
from jaxld._core.noise import choose_rows
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.stage import bucket
from jaxld.decode.worklist import Forest

SEEDS_PER_GROUP = 6  # so that a group of weight alpha has none once in 400 times
MOST_SEEDS = 512
STEPS = 12
EDGE = 3  # deviations of the squared distance; however thin the background, it takes the rows beyond


class Background(NamedTuple):
    """What the rows are if they are not the sphere's."""

    log_density: Float[Array, " rows"] | None  # times the prior odds against it; None for the spheres' own average
    dim: Float[Array, ""]  # the number of columns that it counts


class Spheres(NamedTuple):
    centres: Float[Array, "spheres dim"]
    variances: Float[Array, " spheres"]
    log_odds: Float[Array, "spheres rows"]  # that a row is the sphere's, at the last E step
    held: Float[Array, " spheres"]  # the weight within its edge


def seed_count(alpha: float) -> int:
    return min(bucket(SEEDS_PER_GROUP / alpha), MOST_SEEDS)


def refine(
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    background: Background,
    forest: Forest,
    guesses: Float[Array, " guesses"],
    alpha: ArrayLike,
    seeds: int,
    key: PRNGKeyArray,
) -> Spheres:
    """Spheres from so many `seeds`, and from up to half as many leaves. None is wider than the largest guess."""
    dim, edge, points = background.dim, chi_square_cutoff(background.dim, EDGE), x[choose_rows(weight, seeds, key, 2)]
    rows, widest = Anchored.at(points[0], x), jnp.max(guesses, where=jnp.isfinite(guesses), initial=0)

    def em_step(_: Array, spheres: Spheres) -> Spheres:
        centres, variances = spheres.centres, spheres.variances
        squares = squared_distances(centres, rows, 64 * dim * variances)
        log_odds = membership_log_odds(squares, variances, background)
        held = jnp.where(squares <= edge * variances[:, None], weight, 0).sum(1)

        members = jax.nn.sigmoid(log_odds) * weight
        shares = safe_divide(members, members.sum(1, keepdims=True))
        variances = (jnp.sum(shares * squares, axis=1) + rounding_error(centres) ** 2 + 1e-24) / dim
        return Spheres(dot(shares, x), jnp.minimum(variances, widest**2), log_odds, held)

    centres, sigmas = _neighbourhoods(points, rows, weight, guesses, alpha, dim)
    leaves = jnp.minimum(jnp.arange(seeds // 2), forest.count - 1)
    centres = jnp.concatenate([centres, forest.leaves.mean[leaves]])
    variances = jnp.concatenate([sigmas, forest.leaves.sigma[leaves]]) ** 2 + 1e-24
    start = Spheres(centres, variances, jnp.zeros((len(centres), len(x))), jnp.zeros(len(centres)))
    return jax.lax.fori_loop(0, STEPS, em_step, start)


def membership_log_odds(
    squares: Float[Array, "spheres rows"], variances: Float[Array, " spheres"], background: Background
) -> Float[Array, "spheres rows"]:
    """The E step, from the rows' squared distances."""
    scaled, (other, dim) = squares / variances[:, None], background
    log_density = -(scaled + dim * jnp.log(2 * math.pi * variances)[:, None]) / 2
    if other is None:
        other = jax.nn.logsumexp(log_density, axis=0) - math.log(len(variances))
    return jnp.minimum(log_density - other, (chi_square_cutoff(dim, EDGE) - scaled) / 2)


def _neighbourhoods(
    seeds: Float[Array, "seeds dim"], rows: Anchored, weight: Array, guesses: Array, alpha: ArrayLike, dim: Array
) -> tuple[Float[Array, "seeds dim"], Float[Array, " seeds"]]:
    """The mean of the rows within a pair distance of each seed, at the least guess that makes them alpha / 4.

    In many columns a sphere about the seed itself would hold no other row.
    """
    variances = squared_distances(seeds, rows) / (2 * dim)
    held = jax.vmap(lambda guess: jnp.where(variances <= guess**2, weight, 0).sum(1))(guesses)
    widest = jnp.max(guesses, where=jnp.isfinite(guesses), initial=0)
    sigmas = jnp.min(jnp.where(held >= alpha / 4, jnp.minimum(guesses, widest)[:, None], widest), axis=0)
    members = jnp.where(variances <= sigmas[:, None] ** 2, weight, 0)
    return dot(safe_divide(members, members.sum(1, keepdims=True)), rows.points), sigmas
