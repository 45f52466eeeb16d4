"""Spherical Gaussians that hide inside the search's classes, as real rows do in long, flat or wider junk.

Each refined sphere is tried as a part of the class that it lies in. It is listed if the class's rows are then likelier
than chance would make them, by the likelihood ratio test.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import dot, rounding_error, safe_divide, safe_sqrt, squared_norm
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.stage import stage, where_needed
from jaxld.decode.reduction import DUPLICATE, SPHERE, Entries
from jaxld.decode.spheres import Background, Spheres, membership_log_odds, refine
from jaxld.decode.worklist import Forest
from jaxld.search import HEAVY, Found

LARGEST_PART = 0.8  # of a class that a sphere may be; the rest keeps the class's shape
MOST_SPHERES = 16
DEVIATIONS = 3.5  # of the test; many spheres are tried, and the best is taken


@stage("seeds")
def with_hidden_spheres(
    entries: Entries,
    rows: Rows,
    sample: Sample,
    found: Found,
    forest: Forest,
    guesses: Float[Array, " guesses"],
    alpha: ArrayLike,
    seeds: int,
    key: PRNGKeyArray,
) -> Entries:
    """`entries`, followed by those spheres. They are fitted on the search's batch, and averaged over the sample."""
    batch, (background, class_mass, part) = found.batch, _background(found, alpha)
    spheres, dim = refine(batch.x, batch.weight, background, forest, guesses, alpha, seeds, key), background.dim

    members = jax.nn.sigmoid(spheres.log_odds) * batch.weight
    shares = safe_divide(members, members.sum(1, keepdims=True))
    losses = -class_mass * jnp.log1p(-part)  # of log likelihood, when a row's class gives up the part
    # Light junk, or a light class that is too wide to be listed, has no entry. Its sphere need not do as well as it.
    is_replaceable = ~jnp.append(entries.valid, False)[found.label] & (part > 0.5)
    losses *= jnp.where(is_replaceable, 0.5, 1)
    # Wilks's theorem, for a mean and a variance. The rows of a clump are not independent, and count as one observation.
    observation = dot(shares, found.clump_weight)
    costs = dot(shares, losses) + observation * chi_square_cutoff(dim + 1, DEVIATIONS) / 2
    supported = (spheres.held >= HEAVY * alpha) & (members.sum(1) >= alpha / 4)
    costs = jnp.where(supported & ~_coincides(spheres, entries, found, dim * observation / alpha), costs, jnp.inf)
    taken = _forward_selection(spheres, batch.weight, costs, min(seeds // 4 + 1, MOST_SPHERES))
    centres, variances = spheres.centres[taken], spheres.variances[taken]

    def in_sample() -> Float[Array, "spheres rows"]:
        whole = found._replace(batch=sample, label=found.label_of(sample.frame.lift(sample.x)))
        squares = squared_norm(centres[:, None] - sample.x)
        return membership_log_odds(squares, variances, _background(whole, alpha)[0])

    if len(batch.x) == len(sample.x):
        log_odds = spheres.log_odds[taken]
    else:
        log_odds = where_needed(taken[0] >= 0, in_sample, jnp.zeros((len(taken), len(sample.x))))
    means, spreads, support = sample.averages(rows, jax.nn.sigmoid(log_odds))
    sigmas, thresholds = safe_sqrt(variances), safe_sqrt(chi_square_cutoff(dim) * variances)
    return entries.followed_by(Entries.of(means, sigmas, support, taken >= 0, spreads, thresholds, SPHERE))


def _background(found: Found, alpha: ArrayLike) -> tuple[Background, Float[Array, " rows"], Float[Array, " rows"]]:
    """The search's mixture; and for each row, its class's weight and the part of that which a sphere would take."""
    log_density, dim = found.log_densities(alpha)
    class_mass = jnp.maximum(found.batch_masses()[found.label], 1e-12)
    part = jnp.minimum(alpha / class_mass, LARGEST_PART)
    return Background(log_density + jnp.log((1 - part) / (part * class_mass)), dim), class_mass, part


def _coincides(spheres: Spheres, classes: Entries, found: Found, noise: Array) -> Bool[Array, " spheres"]:
    """Whether a listed class is under twice as wide, and has the same mean but for a squared sampling `noise`."""
    means, spreads = jax.lax.stop_gradient((found.batch.frame.project(classes.means), classes.spreads))
    tolerance = (DUPLICATE**2 + 2 * noise) * spheres.variances + (4 * rounding_error(spheres.centres)) ** 2
    near = squared_norm(spheres.centres[:, None] - means) <= tolerance[:, None]
    return jnp.any(classes.valid & near & (spreads**2 <= (4 * spheres.variances + tolerance)[:, None]), axis=1)


class _Selection(NamedTuple):
    log_odds: Float[Array, "spheres rows"]  # against the background and the spheres that were taken
    costs: Float[Array, " spheres"]  # infinite within a sigma of one that was taken
    taken: Int[Array, " most"]
    turn: Int[Array, ""]
    found: Bool[Array, ""]


def _forward_selection(
    spheres: Spheres, weight: Float[Array, " rows"], costs: Float[Array, " spheres"], most: int
) -> Int[Array, " most"]:
    """The best sphere joins the background, for as long as one gains more than it costs. Padded with -1."""
    centres, variances = spheres.centres, spheres.variances

    def take_best(state: _Selection) -> _Selection:
        log_ratios = jax.nn.softplus(state.log_odds)  # of each row's density with the sphere, to that without
        gains = jnp.nan_to_num(dot(log_ratios, weight) - state.costs)
        best, found = jnp.argmax(gains), gains.max() > 0
        alike = squared_norm(centres - centres[best]) <= jnp.minimum(variances, variances[best])
        costs = jnp.where(alike, jnp.inf, state.costs)
        taken = state.taken.at[state.turn].set(jnp.where(found, best, -1))
        return _Selection(state.log_odds - log_ratios[best], costs, taken, state.turn + 1, found)

    start = _Selection(spheres.log_odds, costs, jnp.full(most, -1), jnp.zeros((), int), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.found & (state.turn < most), take_best, start).taken
