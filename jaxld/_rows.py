"""The door: whatever the caller has becomes one matrix of floats and one vector of weights."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxld._result import is_traced


class Layout(eqx.Module):
    """How a row's columns fold back into the caller's pytree."""

    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def restore(self, flat: Float[Array, "... dim"]) -> PyTree:
        parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1], axis=-1)
        leaves = [part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


class Rows(eqx.Module):
    """The caller's data, which may still hold NaN and huge values."""

    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"] | None
    layout: Layout


def read_rows(x: Any, sample_weight: Any, share: float) -> Rows:
    """Check and convert an estimator's data. Groups of weight `share` must survive the conversion."""
    leaves, layout = _leaves(x)
    if not sum(leaf.size for leaf in leaves):
        raise ValueError(f"x needs at least one row and one column; got shape {leaves[0].shape}.")
    for leaf in leaves:
        _require_resolution(leaf, share)
    return Rows(_join(leaves), _read_weight(sample_weight, len(leaves[0])), layout)


def flatten(x: Any) -> tuple[Float[Array, "rows dim"], Layout]:
    """`x`, in any form that the estimators take, as a matrix; and the way back."""
    leaves, layout = _leaves(x)
    return _join(leaves), layout


def rows_like(x: Any, means: Float[Array, "k dim"]) -> Float[Array, "rows dim"]:
    """New rows for a fitted result. A single row may come without its leading axis."""
    matrix, dim = flatten(x)[0], means.shape[1]
    if matrix.shape == (dim, 1):
        return matrix.reshape(1, dim)
    if matrix.shape[1] != dim:
        raise ValueError(f"x has shape {matrix.shape}, but the result was fitted to {dim} columns.")
    return matrix


def _leaves(x: Any) -> tuple[list[Any], Layout]:
    if isinstance(x, list):  # rows, as in NumPy
        x = jnp.asarray(x) if is_traced(x) else _numeric("x", x)
    leaves, structure = jax.tree.flatten(x, is_leaf=lambda node: isinstance(node, list) and _all_numbers(node))
    leaves = [leaf if isinstance(leaf, jax.Array) else _numeric("x", leaf) for leaf in leaves]
    shapes = [leaf.shape for leaf in leaves]
    if not leaves or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"x needs arrays with one common leading axis, the rows; got shapes {shapes}.")
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise ValueError("x must be real: put real and imaginary parts in columns of their own.")
    single_column = jax.tree_util.treedef_is_leaf(structure) and len(shapes[0]) == 1
    return leaves, Layout(structure, ((1,),) if single_column else tuple(shape[1:] for shape in shapes))


def _all_numbers(items: list[Any]) -> bool:
    return all(isinstance(item, int | float) for item in jax.tree.leaves(items))


def _numeric(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is sparse: pass {name}.toarray().")
    try:
        if hasattr(value, "isna"):  # pandas, whose missing values NumPy cannot convert
            value = value.to_numpy(float, na_value=np.nan) if value.isna().to_numpy().any() else value.to_numpy()
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        return array.astype(float) if array.dtype.kind in "OSU" else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers in a rectangular shape: {error}") from error


def _floats(array: Any) -> Array:
    """In JAX's default precision. Values beyond its range become infinite, and so junk."""
    with np.errstate(over="ignore"):
        array = array.astype(jnp.result_type(float), copy=False)
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _join(leaves: list[Any]) -> Float[Array, "rows dim"]:
    blocks = [_floats(leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))) for leaf in leaves]
    return blocks[0] if len(blocks) == 1 else jnp.concatenate(blocks, axis=1)


def _read_weight(sample_weight: Any, rows: int) -> Float[Array, " rows"] | None:
    if sample_weight is None:
        return None
    on_device = isinstance(sample_weight, jax.Array)
    weight = sample_weight if on_device else _numeric("sample_weight", sample_weight).astype(float)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight needs one entry for each row, shape ({rows},), not {weight.shape}.")
    if not is_traced(sound := (weight.min() >= 0) & (weight.max() > 0) & (weight.max() < np.inf)) and not sound:
        raise ValueError("sample_weight must be finite, not negative and not all zero.")
    return _floats(weight if on_device else weight / weight.max())


def _require_resolution(leaf: Any, share: float) -> None:
    """Refuse data in which rounding to float32 would move a group by over 3% of its own width."""
    if jnp.result_type(float) != np.float32 or is_traced(leaf) or leaf.dtype == np.float32 or leaf.dtype.itemsize < 4:
        return
    rng = np.random.default_rng(0)
    count = min(len(leaf), max(512, int(8 / share)))
    exact = np.asarray(leaf[rng.choice(len(leaf), count, replace=False)], float).reshape(count, -1)
    exact = exact[np.isfinite(exact).all(1)]
    in_range = np.abs(exact).max(1, initial=0) < np.finfo(np.float32).max
    overflows = len(exact) > 0 and not in_range.any()
    exact = exact[in_range]
    if not exact.size and not overflows:
        return

    def is_blurred(row: np.ndarray) -> bool:
        error = np.abs(np.where(np.abs(row) < np.finfo(np.float32).tiny, 0, row.astype(np.float32)) - row).max()
        return error > 0 and 0 < np.quantile(np.abs(exact - row).max(1), share / 2, method="higher") < 30 * error

    probes = exact[: max(8, min(int(8 / share), 10**8 // max(exact.size, 1)))]
    if overflows or np.mean([is_blurred(row) for row in probes]) >= share / 2:
        raise ValueError(
            "x holds detail that float32 cannot resolve. Subtract its offset or change its units, "
            'or call jax.config.update("jax_enable_x64", True).'
        )
