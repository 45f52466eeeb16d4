"""Rows that are handed to a fitted result: read as the fitted rows were, and scored by a bounded set of programs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxld._core.padding import SMALL, crop, is_small
from jaxld._core.rows import join, split
from jaxld._core.stage import MANY_PROGRAMS, bucket, is_traced, stage

FEWEST = 16  # rows in a padded batch


def rows_like(x: Any, means: PyTree, columns: tuple[str, ...], name: str = "x") -> Float[Array, "rows dim"]:
    """`x` as a matrix whose columns are those of `means`. A single row may come without its leading axis."""
    fitted, _, structure = split(means)
    shapes, plain = [leaf.shape[1:] or (1,) for leaf in fitted], jax.tree_util.treedef_is_leaf(structure)
    if plain and isinstance(x, tuple):
        x = list(x)
    if columns and hasattr(x, "to_frame") and set(map(str, x.index)) == set(columns):  # one row of a pandas frame
        x = x.to_frame().T
    leaves, labels, given = split(x)
    leaves = [np.asarray(leaf) if is_small(leaf) else leaf for leaf in leaves]
    leaves = [in_order(leaf, names, columns, name) for leaf, names in zip(leaves, labels, strict=True)]
    if given != structure:
        if not jax.tree_util.treedef_is_leaf(given):
            raise ValueError(f"{name} has the structure {given}, but the result was fitted to {structure}.")
        shapes = [(sum(map(math.prod, shapes)),)]  # the leaves side by side

    def fits(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        return (found or (1,)) in (shape, (math.prod(shape),))

    for rows in (leaves, [leaf[None] for leaf in leaves]):
        if all(leaf.ndim and fits(leaf.shape[1:], shape) for leaf, shape in zip(rows, shapes, strict=True)):
            return join(rows)
    found = [leaf.shape for leaf in leaves]
    raise ValueError(f"{name} has shapes {found}, but the result was fitted to columns of shapes {shapes}.")


def in_order(leaf: Any, labels: list[str] | None, columns: tuple[str, ...], name: str) -> Any:
    """A data frame's columns in the order in which they were fitted."""
    if labels is None or not columns or tuple(labels) == columns:
        return leaf
    place = {label: i for i, label in enumerate(columns)}
    if len(place) == len(columns) and len(set(labels)) == len(labels) and set(labels) <= set(place):
        return leaf[:, np.argsort([place[label] for label in labels])]
    numbered = tuple(map(str, range(len(columns))))
    if numbered in (columns, tuple(labels)):  # pandas' default labels say nothing
        return leaf
    raise ValueError(f"{name} has the columns {labels}, but the result was fitted to {list(columns)}.")


def padded(x: Any) -> Any:
    """Rows on the host get NaN rows up to one of a few lengths, so that batches share their programs."""
    if not isinstance(x, np.ndarray) or x.size > SMALL:
        return x
    length = bucket(max(len(x), min(FEWEST, SMALL // x.shape[1])))
    return np.pad(x, ((0, length - len(x)), (0, 0)), constant_values=np.nan)


def for_each_row(function: Callable[[Any, Array], Array], model: Any, x: Any, axis: int = 0) -> Array:
    """`function(model, x)`, whose result has the rows on `axis`."""
    batch = x if is_traced(model) else padded(x)
    return crop(apply(function, model, batch), len(x), axis)


@stage("function", keep=MANY_PROGRAMS)
def apply(function: Callable[..., Any], model: Any, x: Any) -> Any:
    """`function(model, x)`, compiled. `function` is a name for the program, so it must not be made afresh."""
    return function(model, x)
