"""A test of whether a histogram could come from one class, by checking that it is log-concave.

Gaussian, skewed and flat classes have log-concave densities, and so have their projections. The count in a window is
then at least the geometric mean of the counts in two like windows, equally far to its left and right. Two classes, or
a class and a clump of junk, break that rule even where only a shoulder, and no valley, lies between them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import dot

BINS = 42
WIDTHS = (5, 10)  # of a window, in bins
SPACINGS = (3, 5, 8, 11, 16)  # from a window to each of its neighbours, in bins
TOLERATED_DIP = 0.07  # measured classes are only nearly log-concave, and many rows would show any small departure


def log_concavity_z(counts: Float[Array, "... bins"]) -> Float[Array, "..."]:
    """The largest shortfall of a window's count from its neighbours' geometric mean, in standard errors."""
    left, middle, right = _window_counts(counts)
    return _shortfalls(left, middle, right, TOLERATED_DIP).max(-1)


def deepest_dip(
    counts: Float[Array, "... bins"], least_ratio: Float[ArrayLike, "..."], tolerated_dip: float
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The largest shortfall in standard errors, and the centre of its window as a bin number.

    A window is tested only if both neighbours hold at least `least_ratio` times its count. That leaves out a heavy
    tail, which is not log-concave but keeps falling. A ratio of 1 tests for a valley.
    """
    left, middle, right = _window_counts(counts)
    tested = jnp.minimum(left, right) >= jnp.expand_dims(least_ratio, -1) * middle
    shortfalls = jnp.where(tested, _shortfalls(left, middle, right, tolerated_dip), 0)
    windows = _windows()[1]
    centres = np.arange(BINS, dtype=np.float32) @ windows / windows.sum(0)
    return shortfalls.max(-1), jnp.asarray(centres)[shortfalls.argmax(-1)]


def _window_counts(counts: Float[Array, "... bins"]) -> tuple[Float[Array, "... triples"], ...]:
    return tuple(dot(counts, windows) + 0.5 for windows in _windows())


def _shortfalls(left: Array, middle: Array, right: Array, tolerated_dip: float) -> Array:
    geometric_mean = jnp.sqrt(left * right)
    poisson_variance = (left + right) / 4 + (middle + geometric_mean) / 2
    variance = poisson_variance + (tolerated_dip * geometric_mean) ** 2
    return (geometric_mean - middle) * jax.lax.rsqrt(variance)


@functools.cache
def _windows() -> Float[np.ndarray, "3 bins triples"]:
    """Indicators of the left, middle and right window of every triple that fits in the histogram."""
    bins = np.arange(BINS)
    triples = [
        [(bins >= start) & (bins < start + width) for start in (middle - spacing, middle, middle + spacing)]
        for width in WIDTHS
        for spacing in SPACINGS
        for middle in range(spacing, BINS + 1 - width - spacing)
    ]
    return np.array(triples, np.float32).transpose(1, 2, 0)
