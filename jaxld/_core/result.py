"""What every result shares: a status that says what to change."""

import copy
import dataclasses
import enum
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxld._core.padding import crop
from jaxld._core.stage import is_traced


class Status(enum.IntEnum):
    """Why a result is, or is not, `ok`. `message` says what to change."""

    OK = 0
    BAD_ARGUMENT = 1
    NO_GROUP = 2
    SIZE_TOO_SMALL = 3
    OUT_OF_STEPS = 4
    TOO_MUCH_JUNK = 5
    WRONG_COUNT = 6
    MISSING_VALUES = 7
    OUT_OF_RANGE = 8
    TOO_FEW_ROWS = 9
    UNMATCHED_TRUSTED = 10

    def __str__(self) -> str:
        return self.name

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The estimate succeeded.",
    Status.BAD_ARGUMENT: "sigma must be positive and finite, and sample_weight finite, not negative and not all zero.",
    Status.NO_GROUP: "No group of rows is both heavy and tight enough. Lower alpha or min_weight, or raise sigma.",
    Status.SIZE_TOO_SMALL: "The list does not fit, and its lightest entries were left out. Raise size.",
    Status.OUT_OF_STEPS: "The search ran out of steps or room. Radii hold but are wide. Raise alpha, or add rows.",
    Status.TOO_MUCH_JUNK: "The rows do not fit one Gaussian plus a share eps of junk. Raise eps or sigma.",
    Status.WRONG_COUNT: "The rows do not support so many components. Lower num_components.",
    Status.MISSING_VALUES: "Too many rows hold NaN, infinity or a missing value. Fill those in, or drop their columns.",
    Status.OUT_OF_RANGE: (
        "Rows that could be the real ones are too large, beside the others or sigma, to be searched with them. "
        "Remove them, or fit them apart."
    ),
    Status.TOO_FEW_ROWS: "So few rows do not show their spread. Add rows, raise alpha or min_weight, or give sigma.",
    Status.UNMATCHED_TRUSTED: "The trusted rows fit no group, so the list ignores them. Check their units and columns.",
}


def first_problem(problems: Mapping[Status, ArrayLike]) -> Int[Array, ""]:
    """The code of the first status whose condition is true."""
    code = jnp.asarray(int(Status.OK))
    for status, condition in reversed(list(problems.items())):  # `jnp.select` would be a kernel for each
        code = jnp.where(condition, int(status), code)
    return code.astype(int)


class Result(eqx.Module):
    """An estimate together with its status, which `code` holds as an array."""

    code: eqx.AbstractVar[Int[Array, ""]]

    @property
    def ok(self) -> Bool[Array, ""]:
        return jnp.equal(self.code, int(Status.OK))

    @property
    def status(self) -> Status | Int[Array, "..."]:
        """A `Status`; when traced or batched, an integer array that compares equal to one."""
        return self.code if is_traced(self.code) or np.ndim(self.code) else Status(int(self.code))

    def to_dict(self) -> dict[str, Any]:
        """The array fields by name: what `numpy.savez` takes, and what the constructor takes back."""
        arrays = self._shown() | (shapes.to_arrays() if (shapes := getattr(self, "shapes", None)) else {})
        return arrays | ({"columns": np.array(names)} if (names := getattr(self, "columns", ())) else {})

    def _shown(self) -> dict[str, Any]:
        shown = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
        return {name: value for name, value in shown.items() if value is not None}

    def __repr__(self) -> str:
        def show(leaf: Any) -> Any:
            return jax.typeof(leaf) if is_traced(leaf) else np.asarray(leaf)

        status = self.status
        fields = {"status": status.name if isinstance(status, Status) else status} | jax.tree.map(show, self._shown())
        with np.printoptions(precision=3, threshold=24, edgeitems=3):
            lines = [f"{name}={value}".replace("\n", "\n" + " " * (len(name) + 3)) for name, value in fields.items()]
        return f"{type(self).__name__}(\n" + "".join(f"  {line}\n" for line in lines if line[:5] != "code=") + ")"


Fitted = TypeVar("Fitted", bound=Result)


def with_fields(result: Fitted, **fields: Any) -> Fitted:
    """A copy with other values for some fields. Unlike `dataclasses.replace`, it does not run the constructor."""
    result = copy.copy(result)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def column_names() -> Any:
    """The field for the labels of the data frame that was fitted, by which later frames are read."""
    return eqx.field(default=(), static=True, repr=False, converter=lambda names: tuple(map(str, names)))


def warn_unless_ok(result: Result, x: Any, columns: tuple[str, ...]) -> None:
    """`x` is the matrix that was fitted, and `columns` its labels if it had any."""
    status = result.status
    if not isinstance(status, Status) or status == Status.OK:
        return
    message = f"{status.name}: {status.message}"
    if status == Status.MISSING_VALUES and not is_traced(x):
        missing = np.asarray(jnp.mean(~jnp.isfinite(x), axis=0))
        name = repr(columns[missing.argmax()]) if len(columns) == len(missing) else missing.argmax()
        message += f" Column {name} is missing in {missing.max():.0%} of the rows."
    warnings.warn(message, RuntimeWarning, stacklevel=5)  # past the estimator and its two wrappers


def heaviest_first(
    mass: Array, valid: Bool[Array, " k"], size: int
) -> tuple[Int[Array, " size"], Bool[Array, " size"]]:
    """Indices of the valid entries by falling mass, padded to `size` with the first, and which are not padding."""
    ranks = jnp.pad(jnp.where(valid, mass, -1), (0, max(size - len(mass), 0)), constant_values=-1)
    mass, order = jax.lax.top_k(jax.lax.stop_gradient(ranks), size)
    return jnp.where(mass >= 0, order, order[0]), mass >= 0


def with_columns(result: Fitted, dim: int) -> Fitted:
    """Without the columns past `dim`, which were padding."""
    means, shapes = result.means, result.shapes  # pyright: ignore[reportAttributeAccessIssue]
    return with_fields(result, means=crop(means, dim), shapes=shapes and shapes.cropped(dim))


def with_length(result: Fitted, size: int | None) -> Fitted:
    """With every array that runs along the list padded to `size`; without one, with the padding cut off."""
    length = size or sum(result.valid.tolist())  # pyright: ignore[reportAttributeAccessIssue]

    def resize(path: Any, leaf: Array) -> Array:
        if not leaf.ndim or (path[0].name == "shapes" and path[1].name in ("units", "basis")):
            return leaf
        if length <= len(leaf):
            return crop(leaf, length, axis=0)
        padding = jnp.zeros_like(leaf[:1]) if path[0].name in ("valid", "support", "weights") else leaf[:1]
        return jnp.concatenate([leaf, jnp.repeat(padding, length - len(leaf), axis=0)])

    return jax.tree.map_with_path(resize, result)
