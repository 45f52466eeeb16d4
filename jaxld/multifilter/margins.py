"""Tail bounds for `count` standard Gaussian rows that hold for every function of a family at once.

Each gives a margin that at most a share `level` of the rows pass, except with probability exp(-surprise). With weights,
`count` is their sum over the largest. docs/algorithm.md has the proofs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import root
from jaxld._core.stage import with_standard_promotion

LIFT = 4.0  # distances are taken from this far above the rows' space, which smooths the cone at the centre
MOST_ROWS = 1e5  # beyond, float32 would blur the exponent; a margin for fewer rows still holds
HALVINGS = 12

# Every point of these grids gives a bound, so they only affect how tight it is.
_HEIGHTS = np.geomspace(0.03, 14, 16, dtype=np.float32).repeat(10)
_REACHES = np.tile(np.geomspace(0.3, 1.2, 10, dtype=np.float32), 16)
_TILTS = np.geomspace(0.005, 100, 32, dtype=np.float32)[:, None]
_STRETCHES = 96


@with_standard_promotion
@jax.jit(static_argnames="dim")
def linear_margin(
    level: Array, sides: Array, count: Array, dim: int, surprise: Array, largest: Array
) -> Float[Array, ""]:
    """For all directions, by Gordon's min-max inequality. `largest` is a margin that is known to hold.

    With two `sides`, twice the level may pass it in all. That margin is smaller: a direction must serve both sides.
    """
    count, quantile = jnp.minimum(count, MOST_ROWS), -ndtri(level)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        holds = _log_failure(middle, middle - quantile, level, sides, count, dim) <= -surprise - 0.1
        return jnp.where(holds, bracket[0], middle), jnp.where(holds, middle, bracket[1])

    return jax.lax.fori_loop(0, HALVINGS, halve, (jnp.minimum(quantile, largest), largest))[1]


def _log_failure(margin: Array, excess: Array, level: Array, sides: Array, count: Array, dim: int) -> Array:
    """Bounds log(exp(-c^2 / 2) E exp(c |g|) E exp(-c f)) at the best tilt c.

    Here g is a Gaussian in `dim` dimensions, and f is how far `count` scalars must move for a share `level` to pass.
    """
    # Chernoff's bound on f's lower tail. A scalar within `reach` of the margin saves on the move.
    reach = excess * _REACHES
    rate = _HEIGHTS / reach**2
    width = jnp.sqrt(1 + 2 * rate)
    limits = jnp.broadcast_arrays(width * reach - margin / width, -margin / width, reach - margin, -margin)
    upper, lower, near, past = ndtr(jnp.stack(limits))
    within = jnp.exp(-rate * (margin / width) ** 2) / width * (upper - lower)
    saving = jnp.log1p(sides * (jnp.exp(_HEIGHTS) * (past + within) - near))
    exponent = (count * (saving - _HEIGHTS * sides * level)).reshape(-1, 1)
    step = (1.5 * dim**0.5 + 5) / _STRETCHES
    ends = step * np.arange(1, _STRETCHES + 1, dtype=np.float32)[None]
    below = jnp.minimum(jnp.min(exponent + rate.reshape(-1, 1) * ends**2, axis=0, keepdims=True), 0)

    stretches = below + (np.log(np.expm1(np.minimum(_TILTS * step, 50))) - np.minimum(_TILTS * step, 50))
    of_f = jnp.logaddexp(jax.nn.logsumexp(stretches - _TILTS * (ends - step), axis=1), -_TILTS[:, 0] * ends.max())
    # c |g| <= c^2 / 2b + b |g|^2 / 2, at the best b.
    tilt = _TILTS[:, 0].astype(float)
    b = 2 / (1 + np.sqrt(1 + 4 * dim / tilt**2))
    return jnp.min(of_f + (tilt**2 * (1 / b - 1) / 2 - dim / 2 * np.log1p(-b)).astype(np.float32))


def distance_margin(across: Array, along: Array) -> Array:
    """For the lifted distance from any point, given a margin for the rows' own lengths and one for all directions."""
    both = jnp.hypot(across, along)
    return jnp.where(along <= LIFT, jnp.hypot(both, LIFT - root(LIFT**2 - along**2)), both + along)


def lipschitz_margin(level: ArrayLike, count: Array, surprise: Array) -> Array:
    """For one fixed 1-Lipschitz function, about its median."""
    return -ndtri(rare_enough(level, count, surprise))


def polynomial_margin(level: Float[Array, " levels"], count: Array, size: int, surprise: Array) -> Array:
    """For all functions of variance 1 in a space of dimension `size`: Cantelli's bound, under a PAC-Bayes blur."""
    sharpness = 2.0 ** np.arange(-3, 6, dtype=np.float32)[:, None]
    chance = rare_enough(level[None] / 2, count, surprise + sharpness * (size / 2))
    return jnp.sqrt((1 + 1 / sharpness) * (1 / chance - 1)).min(0)


def rare_enough(level: ArrayLike, count: Array, surprise: Array) -> Array:
    """An event of this probability takes no more than a share `level` of the rows (Okamoto)."""
    return jnp.maximum(jnp.sqrt(level) - jnp.sqrt(surprise / (2 * count)), 0) ** 2
