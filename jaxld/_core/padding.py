"""Small tables are padded to a few shapes, so that most of them share one compiled program.

A padded row has zero weight, and a padded column is zero. Padding and cropping are done in NumPy, where a new shape
compiles nothing. Traced, sharded and large tables are left as they are.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxld._core.rows import Rows
from jaxld._core.stage import bucket, is_traced

SMALL = 2**22  # entries; up to here a trip through the host costs far less than a compilation
SMALLEST_TABLE = 1024, 24  # rows and columns; most measured tables fit in it


def is_small(array: Any) -> bool:
    """Whether it is a JAX array that can be copied to the host at little cost."""
    return isinstance(array, jax.Array) and not is_traced(array) and len(array.devices()) == 1 and array.size <= SMALL


def pad_table(rows: Rows) -> Rows:
    """`rows` with zeros after the last row and column. Its `dim` still counts the caller's columns."""
    if not is_small(rows.x) or is_traced(rows):
        return rows
    (count, dim), (fewest_rows, fewest_columns) = rows.x.shape, SMALLEST_TABLE
    if count <= fewest_rows and dim <= fewest_columns:
        length, width = SMALLEST_TABLE
    else:
        length, width = bucket(count, 2), bucket(max(dim, 8), 2)
    x = np.pad(rows.x, ((0, length - count), (0, width - dim)))
    weight = np.pad(np.ones(count, x.dtype) if rows.weight is None else rows.weight, (0, length - count))
    return Rows(_beside(x, rows.x), _beside(weight, rows.x), rows.dim)


def crop(array: Array, length: int, axis: int = -1) -> Array:
    """The first `length` entries along `axis`."""
    if array.shape[axis] == length:
        return array
    if not is_small(array):
        return jax.lax.slice_in_dim(array, 0, length, axis=axis)
    return _beside(np.take(np.asarray(array), np.arange(length), axis), array)


def _beside(values: np.ndarray, other: Array) -> Array:
    return jax.device_put(values, other.sharding if other.committed else None)
