"""Guesses of sigma (Section 4.2): the scales at which a share of the rows hangs together."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxld._core.linalg import Anchored, squared_distances, squared_norm
from jaxld._core.noise import choose
from jaxld._core.stats import quantile
from jaxld.search import HEAVY

GUESSES = 12
NEIGHBOURHOODS = 4
_STEP = 1.4  # sigma is an upper bound, so one guess serves every spread up to this factor below it


def neighbour_distances(
    probes: Float[Array, "probes dim"], x: Float[Array, "rows dim"], weight: Float[Array, " rows"], mass: Array
) -> Float[Array, " probes"]:
    """The radius of the ball about each probe, itself one of the rows, that holds weight `mass`."""

    def for_block(block: Array) -> Array:
        distances = squared_distances(block, Anchored.at(block[0], x))
        return jax.vmap(lambda squares: quantile(squares, weight, mass))(distances)

    blocks = math.ceil(len(probes) / 32)
    padded = jnp.resize(probes, (blocks, 32, x.shape[1]))
    return jnp.sqrt(jax.lax.map(for_block, padded).ravel()[: len(probes)])


def neighbourhoods(
    x: Float[Array, "rows span"],
    weight: Float[Array, " rows"],
    unexplained: Bool[Array, " rows"],
    share: Array,
    key: PRNGKeyArray,
) -> Bool[Array, "neighbourhoods rows"]:
    """The tightest few neighbourhoods of weight `share` about unexplained rows. Some may be empty."""
    pool = jnp.where(unexplained, weight, 0)
    weight = jnp.where(pool.sum() >= HEAVY * share, pool, weight)  # tight groups in their midst would set the scale
    mass = jnp.minimum(0.9 * share, 0.999 * weight.sum())
    probes = x[choose(pool, 64, key)]
    radii = jnp.where(pool.sum() >= share / 4, neighbour_distances(probes, x, weight, mass), jnp.inf)

    def tightest(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.argmin(left)
        return jnp.where(squared_norm(probes - probes[best]) <= left[best] ** 2, jnp.inf, left), (best, left[best])

    chosen, radii = jax.lax.scan(tightest, radii, length=NEIGHBOURHOODS)[1]
    return (squared_norm(x - probes[chosen, None]) <= radii[:, None] ** 2) & (radii[:, None] < jnp.inf) & (weight > 0)


def guess_sigmas(found: Float[Array, " groups"], suspected: Float[Array, " others"]) -> Float[Array, " guesses"]:
    """Spreads of groups that were `found` come first, so that the rougher `suspected` ones do not lift their rungs."""
    first = ladder(found, GUESSES - NEIGHBOURHOODS)
    served = jnp.any((first[None] >= suspected[:, None]) & (first[None] <= _STEP * suspected[:, None]), axis=1)
    return jnp.sort(jnp.concatenate([first, ladder(jnp.where(served, jnp.inf, suspected), NEIGHBOURHOODS)]))


def ladder(spreads: Float[Array, " spreads"], rungs: int) -> Float[Array, " rungs"]:
    """Rising, with a rung just above each finite spread. Unused rungs are infinite."""

    def rung(left: Array, i: Array) -> tuple[Array, Array]:
        served = (left <= _STEP * left.min()) | (i == rungs - 1)  # the last rung must serve all that are left
        top = jnp.max(jnp.where(served & jnp.isfinite(left), left, -jnp.inf))
        return jnp.where(served, jnp.inf, left), jnp.abs(top)

    return jax.lax.scan(rung, spreads, jnp.arange(rungs))[1]
