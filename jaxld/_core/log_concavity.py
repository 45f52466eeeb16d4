"""A test of whether a histogram could come from one class, by checking that it is log-concave.

Gaussian, skewed and flat classes have log-concave densities, and so have their projections. The count in a window is
then at least the geometric mean of the counts in two like windows, equally far to its left and right. Two classes, or
a class and a clump of junk, break that rule even where only a shoulder, and no valley, lies between them.
"""

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxld._core.linalg import dot

BINS = 42
WIDTHS = (5, 10)  # of a window, in bins
SPACINGS = (3, 5, 8, 11, 16)  # from a window to each of its neighbours, in bins
TOLERATED_DIP = 0.07  # measured classes are only nearly log-concave, and many rows would show any small departure


def log_concavity_z(counts: Float[Array, "... bins"]) -> Float[Array, "..."]:
    """The largest shortfall of a window's count from its neighbours' geometric mean, in standard errors."""
    left, middle, right = (dot(counts, windows) + 0.5 for windows in _windows())
    geometric_mean = jax.numpy.sqrt(left * right)
    poisson_variance = (left + right) / 4 + (middle + geometric_mean) / 2
    variance = poisson_variance + (TOLERATED_DIP * geometric_mean) ** 2
    return ((geometric_mean - middle) * jax.lax.rsqrt(variance)).max(-1)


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
