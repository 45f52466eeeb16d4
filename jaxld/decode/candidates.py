"""The result of `list_decode`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxld._core.arguments import check_failure_probability
from jaxld._core.new_rows import apply, for_each_row, padded, rows_like
from jaxld._core.result import Result, column_names, with_fields
from jaxld._core.rows import require_float32_resolves, unlabelled
from jaxld._core.shapes import Shapes, column_deviations, score_rows
from jaxld._core.stage import is_traced, stage
from jaxld.decode import selection
from jaxld.decode.tree import Tree


class Candidates(Result):
    """A short list of means, largest support first. The order says nothing about which is the true one.

    If `sigma` was given, the true mean is within the radius of the candidate nearest to it. If not, the same holds
    among the candidates whose `sigmas` are at least the real rows' spread.

    Attributes:
        means: the candidates, each shaped like one row.
        radii: their certified errors, in the data's units. Infinite for a candidate that the tree has ruled out.
        sigmas: the bound on the inliers' spread on which each radius is conditional.
        support: the share of the data that each explains. About zero for an entry that is listed only because the
            search could not rule its neighbourhood out.
        valid: false for padding, which repeats the first candidate with zero support.
        spreads: the standard deviation per coordinate of each candidate's rows.
        thresholds: the distance past which a row is not a candidate's, measured in its shape.
        tree: the search's `Tree`; None if `size` was given.
        heavy_tails: whether `tails` was "heavy".
        first_has_priority: whether the first candidate is the rows nearest to trusted ones. `inliers` then gives it
            every row within its threshold.
        shapes: the shape of each candidate's rows, as in `Mixture`; None for spheres.
        columns: the labels of the data frame that was fitted, by which later frames are read.
    """

    means: PyTree[Float[Array, "length ..."]]
    radii: Float[Array, " length"]
    sigmas: Float[Array, " length"]
    support: Float[Array, " length"]
    valid: Bool[Array, " length"]
    spreads: Float[Array, " length"]
    thresholds: Float[Array, " length"]
    code: Int[Array, ""]
    tree: Tree | None = eqx.field(repr=False)
    heavy_tails: Bool[Array, ""]
    first_has_priority: Bool[Array, ""]
    shapes: Shapes | None = eqx.field(repr=False)
    columns: tuple[str, ...] = column_names()

    def __init__(
        self,
        means: PyTree,
        radii: Array,
        sigmas: Array,
        support: Array,
        valid: Array,
        spreads: Array,
        thresholds: Array,
        code: Array,
        tree: Tree | None = None,
        heavy_tails: ArrayLike = False,
        shapes: Shapes | None = None,
        columns: Any = (),
        first_has_priority: ArrayLike = False,
        **saved_shapes: ArrayLike,
    ) -> None:
        self.means, self.radii, self.sigmas, self.support, self.valid = means, radii, sigmas, support, valid
        self.spreads, self.thresholds, self.code, self.tree = spreads, thresholds, code, tree
        self.heavy_tails, self.columns = jnp.asarray(heavy_tails), columns
        self.first_has_priority = jnp.asarray(first_has_priority)
        self.shapes = Shapes.from_arrays(saved_shapes) if saved_shapes else shapes

    def scores(self, x: Any) -> Float[Array, "length rows"]:
        """Each row's log density under a spherical Gaussian at each candidate; minus infinity for an unusable row."""
        return for_each_row(_scores, self._arrays, rows_like(x, self.means, self.columns), axis=1)

    def inliers(self, x: Any) -> Bool[Array, "length rows"]:
        """Give each row to the candidate that explains it best, or to none."""
        return for_each_row(_inliers, self._arrays, rows_like(x, self.means, self.columns), axis=1)

    def select(self, trusted_rows: Any) -> Int[Array, ""]:
        """The index of the candidate nearest to the mean of one or more rows known to be real.

        Rows with NaN are left out, and so is a row far from the others. If none is left, this raises `ValueError`;
        inside a trace it cannot, and `selected_radius` is infinite.
        """
        return apply(_select, self._arrays, self._read_trusted(trusted_rows))

    def selected_radius(self, trusted_rows: Any, failure_probability: float = 1e-3) -> Float[Array, ""]:
        """The true mean is within this distance of `means[select(trusted_rows)]`, with or without `sigma`.

        The trusted rows must be fresh draws of the real rows, on which the fitted data do not depend. The bound's
        `failure_probability` adds to that of `list_decode`.
        """
        chance = check_failure_probability(failure_probability)
        return apply(_selected_radius, (self._arrays, chance), self._read_trusted(trusted_rows))

    @property
    def _arrays(self) -> "Candidates":
        """Without the tree or any names, which would be more things to compile for."""
        require_float32_resolves(self.means, lambda: column_deviations(self.spreads, self.shapes))
        return with_fields(unlabelled(self), tree=None)

    def _read_trusted(self, trusted_rows: Any) -> Float[Array, "rows dim"]:
        if not len(self.valid):
            raise ValueError("The list is empty, so trusted rows have nothing to select.")
        return read_trusted("trusted_rows", trusted_rows, self.means, self.columns)


def read_trusted(name: str, rows: Any, means: PyTree, columns: tuple[str, ...]) -> Float[Array, "rows dim"]:
    """Padded with NaN rows."""
    empty = isinstance(rows, list | tuple) and not rows
    x = np.zeros((0, 1)) if empty else rows_like(rows, means, columns, name)
    if not len(x) or not (is_traced(x) or np.isfinite(x).all(1).any()):
        raise ValueError(f"{name} needs at least one row with no NaN, infinity or missing value.")
    return padded(x)


def _scores(result: Candidates, x: Array) -> Array:
    return score_rows(result.means, result.spreads, result.thresholds, None, x)[0]


def _inliers(result: Candidates, x: Array) -> Array:
    scores, within = score_rows(result.means, result.spreads, result.thresholds, result.shapes, x)
    prior = jnp.log(jnp.maximum(result.support, 1e-3 * result.support.max(initial=1e-9)))
    prior = jnp.where(result.first_has_priority & (jnp.arange(len(prior)) == 0), 1e30, prior)
    scores = jnp.where(within & result.valid[:, None], scores + prior[:, None], -jnp.inf)
    best = (scores == scores.max(0, initial=-jnp.inf)) & (scores > -jnp.inf)
    return best & (jnp.cumsum(best, axis=0) == 1)


def _select(result: Candidates, x: Array) -> Array:
    result, x = jax.lax.stop_gradient((result, x))
    unit = result.spreads.max()  # in the data's own units, squares could overflow
    means, used = result.means, selection.without_strays(x / unit, result.sigmas.min() / unit)
    scores = score_rows(means, result.spreads, result.thresholds, result.shapes, x)[0]
    return selection.choose(means / unit, result.valid, x / unit, used, scores)


def _selected_radius(model: tuple[Candidates, Array], x: Array) -> Array:
    return _error_bound(*model, x, _select(model[0], x), fresh=True)


@stage()
def with_trusted_radius(result: Candidates, chance: ArrayLike, x: Float[Array, "rows dim"]) -> Candidates:
    """With a first radius that holds for the group of the trusted rows `x`, which steered the search."""
    radius = _error_bound(result, chance, x, jnp.zeros((), int), fresh=False)
    first = (jnp.arange(len(result.valid)) == 0) | ~result.valid
    return eqx.tree_at(lambda result: result.radii, result, jnp.where(first, radius, result.radii))


def _error_bound(result: Candidates, chance: ArrayLike, x: Array, chosen: Array, *, fresh: bool) -> Array:
    result, x = jax.lax.stop_gradient((result, x))
    unit = result.spreads.max()
    balls = result.means / unit, result.radii / unit, result.sigmas / unit
    # In a result that is not ok, an infinite radius may be one that was never worked out.
    possible = result.valid & (jnp.isfinite(result.radii) | ~result.ok)
    trusted = selection.Trusted.of(x / unit, jnp.isfinite(x).all(1))
    return unit * selection.error_bound(*balls, possible, chosen, trusted, result.heavy_tails, chance, fresh=fresh)
