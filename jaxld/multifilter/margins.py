"""Tail bounds for `count` standard Gaussian rows that hold for every function of a family at once.

Each gives a margin that at most a share `level` of the rows pass, except with probability delta. With weights,
`count` is their sum over the largest. docs/algorithm.md has the proofs.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, Float
from scipy import special

from jaxld._core.linalg import safe_sqrt
from jaxld._core.stage import is_traced

LEVELS = (0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.025, 0.01, 0.003, 0.0)
LIFT = 4.0  # the ball filter cuts on sqrt(distance^2 + LIFT^2), which unlike the distance is smooth at the centre
COUNTS_PER_OCTAVE = 16  # in the table of linear margins; rounding down then loses under 5% of the count
HALVINGS = 10

# Every point of these grids gives a bound, so they only affect how tight it is.
_CAPS = np.geomspace(0.03, 14, 14).repeat(7)  # Chernoff's parameter times w^2, in the notation of the proof
_WIDTHS = np.tile(np.geomspace(0.3, 1.2, 7), 14)  # w, as a multiple of the margin's excess over the normal quantile
_TILTS = np.geomspace(0.02, 40, 24)  # c
_INTERVALS = 96  # of the integral over f


def linear_margins(count: Float[Array, ""], most: float, dim: int, log_inv_delta: float) -> Float[Array, "2 levels"]:
    """For all directions: on one side, and on both sides with twice the level. Infinite where none is proved.

    They are worked out in NumPy for a grid of counts, since a margin for fewer rows still holds. A traced `count`,
    which is at most `most`, is looked up in a table.
    """
    if not is_traced(count):
        entry = math.floor(COUNTS_PER_OCTAVE * math.log2(float(np.fmax(count, 1))))
        return jnp.asarray(_table_entry(entry, dim, log_inv_delta).copy())
    entries = range(math.floor(COUNTS_PER_OCTAVE * math.log2(max(most, 1))) + 1)
    table = jnp.asarray(np.stack([_table_entry(entry, dim, log_inv_delta) for entry in entries]))
    return table[jnp.clip(COUNTS_PER_OCTAVE * jnp.log2(count), 0, entries[-1]).astype(int)]


@functools.lru_cache(4096)
def _table_entry(entry: int, dim: int, log_inv_delta: float) -> Float[np.ndarray, "2 levels"]:
    """Bisection on each margin's excess over the normal quantile. Only a margin that has passed is returned."""
    count = 2 ** (entry / COUNTS_PER_OCTAVE)
    level, sides = (grid.reshape(-1, 1) for grid in np.meshgrid(LEVELS[:-1], [1, 2]))
    low, high = np.full(level.shape, 0.01), np.full(level.shape, dim**0.5 + 16)
    margins = np.full(level.shape, np.inf)
    for _ in range(HALVINGS):
        excess = np.sqrt(low * high)
        holds = _log_failure(excess, level, sides, count, dim)[:, None] <= -log_inv_delta
        low, high = np.where(holds, low, excess), np.where(holds, excess, high)
        margins = np.where(holds, excess - special.ndtri(level), margins)
    return np.pad(margins.reshape(2, -1), ((0, 0), (0, 1)), constant_values=np.inf)


def _log_failure(excess: np.ndarray, level: np.ndarray, sides: np.ndarray, count: float, dim: int) -> np.ndarray:
    """By Gordon's inequality a margin fails with probability at most exp(-c^2 / 2) E exp(c |g|) E exp(-c f), for any c.

    Here g is a Gaussian in `dim` dimensions, and f is how far `count` scalars must move for a share `level` to pass.
    """
    # Chernoff's bound: log P(f <= r) <= exponent + rate * r^2.
    margin, width = excess - special.ndtri(level), excess * _WIDTHS
    rate = _CAPS / width**2
    scale = np.sqrt(1 + 2 * rate)
    within = special.ndtr(scale * width - margin / scale) - special.ndtr(-margin / scale)
    within *= np.exp(-rate * (margin / scale) ** 2) / scale
    generating = 1 + sides * (np.exp(_CAPS) * (special.ndtr(-margin) + within) - special.ndtr(width - margin))
    exponent = count * (np.log(generating) - _CAPS * sides * level)

    # E exp(-c f) is the integral of c exp(-c r) P(f <= r). On each interval P is taken at the right end.
    edges = np.linspace(0, 1.5 * dim**0.5 + 5, _INTERVALS + 1)
    log_below = np.array(
        [np.min(a[:, None] + b[:, None] * edges[1:] ** 2, axis=0) for a, b in zip(exponent, rate, strict=True)]
    )
    log_terms = np.minimum(log_below, 0)[:, None] - np.outer(_TILTS, edges[:-1])
    log_sums = log_terms.max(2) + np.log(np.exp(log_terms - log_terms.max(2, keepdims=True)).sum(2))
    of_f = np.logaddexp(log_sums + np.log(-np.expm1(-_TILTS * edges[1])), -_TILTS * edges[-1])

    # c |g| <= c^2 / 2b + b |g|^2 / 2, at the best b.
    b = 2 / (1 + np.sqrt(1 + 4 * dim / _TILTS**2))
    return np.min(of_f + _TILTS**2 * (1 / b - 1) / 2 - dim / 2 * np.log1p(-b), axis=1)


def distance_margin(across: Array, along: Array) -> Array:
    """For the ball filter's distance from any point, from margins for the rows' lengths and for all directions."""
    both = jnp.hypot(across, along)
    return jnp.where(along <= LIFT, jnp.hypot(both, LIFT - safe_sqrt(LIFT**2 - along**2)), both + along)


def lipschitz_margin(level: ArrayLike, count: Array, log_inv_delta: Array) -> Array:
    """For one fixed 1-Lipschitz function, about its median."""
    return -ndtri(rare_enough(level, count, log_inv_delta))


def polynomial_margin(level: Float[Array, " levels"], count: Array, size: ArrayLike, log_inv_delta: Array) -> Array:
    """For all functions of variance 1 in a space of dimension `size`: Cantelli's bound, made uniform by PAC-Bayes."""
    precision = 2.0 ** np.arange(-3, 6, dtype=np.float32)[:, None]  # of the prior on the coefficients, over `size`
    chance = rare_enough(level[None] / 2, count, log_inv_delta + precision * (size / 2))
    return jnp.sqrt((1 + 1 / precision) * (1 / chance - 1)).min(0)


def rare_enough(level: ArrayLike, count: Array, log_inv_delta: Array) -> Array:
    """An event of this probability takes no more than a share `level` of the rows (Okamoto)."""
    return jnp.maximum(jnp.sqrt(level) - jnp.sqrt(log_inv_delta / (2 * count)), 0) ** 2
