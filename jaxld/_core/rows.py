"""Reading input: whatever the caller has becomes one matrix of floats and one vector of weights."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxld._core.result import Fitted, with_fields
from jaxld._core.stage import is_traced


class Layout(eqx.Module):
    """How a row's columns fold back into the caller's pytree, and their labels where they came from data frames.

    It stays out of compiled stages: each set of names would otherwise get a program of its own.
    """

    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    columns: tuple[str, ...] = eqx.field(static=True)

    def restore(self, flat: Float[Array, "... dim"]) -> PyTree:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1]
        parts = jnp.split(flat, ends, axis=-1) if len(ends) else [flat]
        leaves = [part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def label(self, result: Fitted, field: str) -> Fitted:
        """`result` with its flat `field` in the caller's pytree, and with the columns' labels."""
        return with_fields(result, **{field: self.restore(getattr(result, field))}, columns=self.columns)

    def template(self) -> PyTree:
        """The caller's pytree with no rows."""
        return jax.tree.unflatten(self.structure, [np.empty((0, *shape)) for shape in self.shapes])


class Rows(eqx.Module):
    """The caller's data, which may still hold NaN and huge values."""

    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"] | None
    dim: Float[ArrayLike, ""]  # the number of columns that are not padding


def read_rows(x: Any, sample_weight: Any, share: float) -> tuple[Rows, Layout]:
    """Check and convert an estimator's data. Groups of weight `share` must survive the conversion."""
    refuse_tuple_of_rows("x", x)
    leaves, layout = _with_layout(x)
    if not sum(leaf.size for leaf in leaves):
        raise ValueError(f"x needs at least one row and one column; got shape {leaves[0].shape}.")
    for leaf in leaves:
        _require_resolution(leaf, share)
    matrix = _on_device(join(leaves))
    return Rows(matrix, _read_weight(sample_weight, len(matrix)), float(matrix.shape[1])), layout


def flatten(x: Any) -> tuple[Float[Array, "rows dim"], Layout]:
    """`x`, in any form that the estimators take, as a matrix; and the way back."""
    leaves, layout = _with_layout(x)
    return _on_device(join(leaves)), layout


def unlabelled(result: Fitted) -> Fitted:
    """`result` as a stage takes it: with `means` as a matrix, and no column labels."""
    return with_fields(result, means=flatten(result.means)[0], columns=())  # pyright: ignore[reportAttributeAccessIssue]


def refuse_tuple_of_rows(name: str, x: Any) -> None:
    """NumPy reads a tuple of like arrays as rows, and JAX as a pytree. A pair of matrices is plainly the second."""
    if type(x) is tuple and len(shapes := {getattr(item, "shape", None) or _length(item) for item in x}) == 1:
        if (shape := shapes.pop()) and (len(shape) == 1 or len(x) > 2):
            raise ValueError(
                f"{name} is a tuple of {len(x)} arrays of shape {shape}, which could be rows or a pytree. "
                f"Pass list({name}) if they are rows, and dict(enumerate({name})) if not."
            )


def _length(item: Any) -> tuple[int, ...]:
    return np.shape(item) if isinstance(item, list) and _all_numbers(item) else ()


def split(x: Any) -> tuple[list[Any], list[list[str] | None], Any]:
    """The arrays in `x`, the column labels of those that were data frames, and its structure."""
    if isinstance(x, list):  # rows, as in NumPy
        x = jnp.asarray(x) if is_traced(x) else _numeric("x", x)

    def is_leaf(node: Any) -> bool:  # JAX's sparse matrices are pytrees of their entries and indices
        return hasattr(node, "todense") or (isinstance(node, list) and _all_numbers(node))

    named, structure = jax.tree.flatten_with_path(x, is_leaf=is_leaf)
    leaves = [leaf if isinstance(leaf, jax.Array) else _numeric("x", leaf) for _, leaf in named]
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise ValueError("x must be real: put real and imaginary parts in columns of their own.")
    labels = [
        [f"{jax.tree_util.keystr(path)}{label}" for label in leaf.columns] if hasattr(leaf, "columns") else None
        for path, leaf in named
    ]
    return leaves, labels, structure


def join(leaves: list[Any]) -> Any:
    """Side by side, as floats. NumPy arrays stay on the host, where a new shape compiles nothing."""
    shapes = [leaf.shape for leaf in leaves]
    if not leaves or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"x needs arrays with one common leading axis, the rows; got shapes {shapes}.")
    blocks = [_floats(leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))) for leaf in leaves]
    on_host = all(isinstance(block, np.ndarray) for block in blocks)
    return blocks[0] if len(blocks) == 1 else (np if on_host else jnp).concatenate(blocks, axis=1)


def _with_layout(x: Any) -> tuple[list[Any], Layout]:
    leaves, labels, structure = split(x)
    if not leaves or any(not leaf.ndim for leaf in leaves):
        raise ValueError(f"x needs arrays with a leading axis, the rows; got shapes {[a.shape for a in leaves]}.")
    single_column = jax.tree_util.treedef_is_leaf(structure) and leaves[0].ndim == 1
    shapes = ((1,),) if single_column else tuple(leaf.shape[1:] for leaf in leaves)
    return leaves, Layout(structure, shapes, tuple(name for names in labels for name in names or ()))


def _all_numbers(items: list[Any]) -> bool:
    return all(isinstance(item, int | float) for item in jax.tree.leaves(items))


def _numeric(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "todense"):
        raise ValueError(f"{name} is sparse: pass {name}.todense().")
    try:
        if hasattr(value, "isna"):  # pandas, whose missing values NumPy cannot convert
            value = value.to_numpy(float, na_value=np.nan) if value.isna().to_numpy().any() else value.to_numpy()
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype.names:
            raise TypeError("a structured array has fields in place of columns")
        return array.astype(float) if array.dtype.kind in "OSU" else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers in a rectangular shape: {error}") from error


def _floats(array: Any) -> Any:
    """In JAX's default precision. Values beyond its range become infinite, and so junk."""
    with np.errstate(over="ignore"):
        return array.astype(jnp.result_type(float), copy=False)


def _on_device(array: Any) -> Array:
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _read_weight(sample_weight: Any, rows: int) -> Float[Array, " rows"] | None:
    if sample_weight is None:
        return None
    on_device = isinstance(sample_weight, jax.Array)
    weight = sample_weight if on_device else _numeric("sample_weight", sample_weight).astype(float)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight needs one entry for each row, shape ({rows},), not {weight.shape}.")
    if not is_traced(is_valid := (weight.min() >= 0) & (weight.max() > 0) & (weight.max() < np.inf)) and not is_valid:
        raise ValueError("sample_weight must be finite, not negative and not all zero.")
    if not on_device:
        return _on_device(_floats(weight / weight.max()))
    # Weights are relative, and their sum must not overflow. The largest one's reciprocal could underflow.
    weight = _floats(weight)
    scale = jax.lax.rsqrt(jax.lax.stop_gradient(jnp.abs(weight).max()))
    return jax.lax.optimization_barrier(weight * scale) * scale


def require_float32_resolves(means: PyTree, deviations: Callable[[], Any]) -> None:
    """Refuse to use float64 `means` in float32, if that would move a row by over 3% of the `deviations` about them."""
    leaves = jax.tree.leaves(means)
    if jnp.result_type(float) != np.float32 or is_traced(leaves) or all(leaf.dtype != np.float64 for leaf in leaves):
        return
    spreads, limits = np.asarray(deviations()), np.finfo(np.float32)
    sizes = np.abs(np.hstack([np.asarray(leaf).reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]))
    errors = np.maximum(sizes * limits.eps / 4, limits.tiny)
    if np.any((spreads > 0) & (spreads < 30 * errors)) or np.any(np.maximum(sizes, spreads) > limits.max):
        raise ValueError(
            "This result holds detail that float32 cannot resolve. "
            'Call jax.config.update("jax_enable_x64", True) before you open or use it.'
        )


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

    def is_unresolved(row: np.ndarray) -> bool:
        error = np.abs(np.where(np.abs(row) < np.finfo(np.float32).tiny, 0, row.astype(np.float32)) - row).max()
        return error > 0 and 0 < np.quantile(np.abs(exact - row).max(1), share / 2, method="higher") < 30 * error

    probes = exact[: max(8, min(int(8 / share), 10**8 // max(exact.size, 1)))]
    if overflows or np.mean([is_unresolved(row) for row in probes]) >= share / 2:
        raise ValueError(
            "x holds detail that float32 cannot resolve. Subtract its offset or change its units, "
            'or call jax.config.update("jax_enable_x64", True).'
        )
