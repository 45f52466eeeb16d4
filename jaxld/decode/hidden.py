"""Spherical Gaussians that hide inside the search's classes, as real rows do in long, flat or wider junk.

Each refined sphere is tried as a part of the class that it lies in. It is listed if the class's rows are then likelier
by more than its parameters cost, by Akaike's criterion.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import dot, safe_divide, safe_sqrt
from jaxld._core.rows import Rows
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.stage import stage
from jaxld._core.stats import effective_count
from jaxld.decode.reduction import SPHERE, Entries
from jaxld.decode.spheres import Background, Spheres, refine
from jaxld.decode.worklist import Forest
from jaxld.search import HEAVY, Found

LARGEST_PART = 0.8  # of a class that a sphere may be; the rest keeps the class's shape
MOST_SPHERES = 16


@stage("seeds")
def with_hidden_spheres(
    entries: Entries,
    rows: Rows,
    found: Found,
    forest: Forest,
    guesses: Float[Array, " guesses"],
    alpha: ArrayLike,
    seeds: int,
    key: PRNGKeyArray,
) -> Entries:
    """`entries`, followed by those spheres. Their means are averages of the searched rows."""
    batch, (log_density, dim) = found.batch, found.log_densities()
    class_mass = jnp.maximum(found.batch_masses()[found.label], 1e-12)  # for each row
    part = jnp.minimum(alpha / class_mass, LARGEST_PART)
    background = Background(log_density + jnp.log((1 - part) / (part * class_mass)), dim)
    spheres = refine(batch.x, batch.weight, background, forest, guesses, alpha, seeds, key)

    # In log likelihood for each row: what a sphere's class loses by giving up the part, and what its parameters cost.
    # A light class that is too wide to be listed has no entry to duplicate, so its sphere need not do as well as it.
    members, replaceable = jax.nn.sigmoid(spheres.log_odds) * batch.weight, ~entries.valid[found.label]
    losses = -class_mass * jnp.log1p(-part) * jnp.where(replaceable & (part > 0.5), 0.5, 1)
    loss = safe_divide(dot(members, losses), members.sum(1))
    costs = jnp.where(spheres.held >= HEAVY * alpha, loss + (dim + 1) / effective_count(batch.weight), jnp.inf)
    taken = _forward_selection(spheres, batch.weight, costs, min(seeds // 4 + 1, MOST_SPHERES))

    means, spreads, support = batch.averages(rows, jax.nn.sigmoid(spheres.log_odds[taken]))
    sigmas = safe_sqrt(spheres.variances[taken])
    thresholds = sigmas * jnp.sqrt(chi_square_cutoff(dim))
    return entries.followed_by(Entries.of(means, sigmas, support, taken >= 0, spreads, thresholds, SPHERE))


class _Selection(NamedTuple):
    log_odds: Float[Array, "spheres rows"]  # against the background and the spheres that were taken
    taken: Int[Array, " most"]
    turn: Int[Array, ""]
    found: Bool[Array, ""]


def _forward_selection(
    spheres: Spheres, weight: Float[Array, " rows"], costs: Float[Array, " spheres"], most: int
) -> Int[Array, " most"]:
    """The best sphere joins the background, for as long as one gains more than it costs. Padded with -1."""

    def take_best(state: _Selection) -> _Selection:
        log_ratios = jax.nn.softplus(state.log_odds)  # of each row's density with the sphere, to that without
        gains = dot(log_ratios, weight) - costs
        best, found = jnp.argmax(gains), gains.max() > 0
        taken = state.taken.at[state.turn].set(jnp.where(found, best, -1))
        return _Selection(state.log_odds - log_ratios[best], taken, state.turn + 1, found)

    start = _Selection(spheres.log_odds, jnp.full(most, -1), jnp.zeros((), int), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.found & (state.turn < most), take_best, start).taken
