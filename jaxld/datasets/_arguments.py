"""The arguments that all generators share."""

import math
import numbers

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


def generator(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator seeded by the key's bits."""
    advice = "key must be one concrete JAX key, such as jax.random.key(0); generators cannot be traced."
    try:
        bits = np.asarray(jax.random.key_data(key))
    except TypeError as error:
        raise ValueError(advice) from error
    if bits.ndim != 1:
        raise ValueError(advice)
    return np.random.default_rng(bits)


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {count!r}.")


def check_alpha(alpha: float, largest: float) -> None:
    if not 0 < alpha <= largest:
        raise ValueError(f"alpha must be in (0, {largest}], got {alpha}.")


def split_rows(rows: int, alpha: float) -> tuple[int, int]:
    """How many rows are inliers and how many junk. Rounding up keeps the inliers' share at least alpha."""
    inliers = math.ceil(alpha * rows * (1 - 1e-12))  # 0.07 * 100 is 7.000000000000001
    return inliers, rows - inliers
