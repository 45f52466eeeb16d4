"""The working copy of the data: finite, in safe units, of bounded size, and outside differentiation."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.blocks import map_rows
from jaxld._core.keys import Draw
from jaxld._core.linalg import HUGE, dot, factorise, safe_divide, safe_sqrt, squared_norm
from jaxld._core.quantiles import weighted_quantiles
from jaxld._core.result import Status
from jaxld._core.rows import Rows
from jaxld._core.shapes import Shapes
from jaxld._core.sharding import replicate
from jaxld._core.stage import bucket, stage
from jaxld._core.stats import average

LARGE = 1e9  # units; a Gaussian with some of its rows below this has none above HUGE
MANY_COLUMNS = 256
FEWEST_INLIERS = 2.5  # without sigma: two rows give one distance, which may be any share of their spread
NEARLY_ALL = 0.98  # of a group's weight
MOST_INCOMPLETE = 0.05  # of the rows may be left out for a missing value without a warning


class Frame(eqx.Module):
    """The map from the caller's coordinates to the working ones."""

    unit: Float[Array, ""]  # a power of two, so that dividing by it is exact
    basis: Float[Array, "dim span"] | None  # the rows' span, where there are more columns than rows
    total: Float[Array, ""]  # all rows' weight, junk included
    valid_arguments: Bool[Array, ""]  # traced ones cannot be checked before the call
    incomplete: Bool[Array, ""]  # whether rows with NaN or infinity leave too little weight for a group
    overflowed: Bool[Array, ""]  # whether the rows that are too large to use could be a group
    dim: Float[Array, ""]  # the number of the caller's columns
    most_missing: Float[Array, ""] | None = None  # NaN values that a usable row may have; by default none

    @property
    def problems(self) -> dict[Status, Array]:
        """What is wrong before any search begins."""
        return {
            Status.BAD_ARGUMENT: ~self.valid_arguments,
            Status.MISSING_VALUES: self.incomplete,
            Status.OUT_OF_RANGE: self.overflowed,
        }

    @property
    def searchable(self) -> Bool[Array, ""]:
        """Whether the real rows can be among the usable ones. If not, no radius holds."""
        return self.valid_arguments & ~self.incomplete & ~self.overflowed

    def clean(self, x: Array, weight: Array | None) -> tuple[Float[Array, "rows dim"], Float[Array, " rows"]]:
        """Rows in working units and their shares of the total weight. Unusable rows are zero in both."""
        share = (jnp.ones(len(x)) if weight is None else weight) / self.total
        usable = (_magnitudes(x, self.most_missing) / self.unit <= HUGE) & (share > 0)
        return jnp.where(usable[:, None], x, 0) / self.unit, jnp.where(usable, share, 0)

    def project(self, x: Array) -> Array:
        return x if self.basis is None else dot(x, self.basis)

    def lift(self, x: Array) -> Array:
        return x if self.basis is None else dot(x, self.basis.T)

    def lift_shapes(self, shapes: Shapes) -> Shapes:
        if self.basis is None:
            return shapes
        return dataclasses.replace(shapes, units=jnp.ones(len(self.basis)), basis=self.lift(shapes.basis))


class Sample(eqx.Module):
    """Rows in working coordinates. Each weight estimates a share of the caller's total weight."""

    x: Float[Array, "size span"]
    weight: Float[Array, " size"]
    index: Int[Array, " size"]  # each row's place in the caller's data
    step: Float[Array, ""]  # a row of weight w was drawn with probability w / step; zero if all were kept
    sigma: Float[Array, ""] | None
    frame: Frame

    @property
    def guesses(self) -> Float[Array, " guesses"]:
        """A given sigma, as the one guess that need be tried."""
        return jnp.zeros(0) if self.sigma is None else self.sigma[None]

    def subsample(self, index: Int[Array, " part"], weight: Float[Array, " rows"]) -> "Sample":
        """The rows at `index`, with the first of these weights. It no longer knows how they were drawn."""
        return dataclasses.replace(self, x=self.x[index], weight=weight[: len(index)], index=self.index[index])

    def as_given(self, rows: Rows) -> tuple[Float[Array, "size dim"], Float[Array, " size"]]:
        """These rows in the caller's columns, and their weights, with the derivatives of `rows`."""
        x, weight = self.frame.clean(*jax.tree.map(lambda array: array[self.index], (rows.x, rows.weight)))
        return x, weight * jax.lax.stop_gradient(safe_divide(self.weight, weight))

    def averages(self, rows: Rows, members: Float[Array, "k size"]) -> tuple[Array, Array, Array]:
        """Each group's mean, spread per coordinate and mass, with the derivatives of `rows`."""
        x, weight = self.as_given(rows)

        def for_group(own: Array) -> tuple[Array, Array, Array]:
            mass, mean = dot(own, weight), average(x, own * weight)
            squares = squared_norm(jnp.where(own[:, None] > 0, x - mean, 0))
            return mean, safe_sqrt(safe_divide(dot(own * weight, squares), mass * self.frame.dim)), mass

        return jax.lax.map(for_group, members)


def sample_size(rows: Rows, share: float, more: int = 0) -> int:
    """Enough rows to see a group of weight `share` clearly, or `more` of it; all of them if that is nearly as many."""
    count, dim = rows.x.shape
    wanted = math.ceil(max(min(max(2000, 16 * dim, more) / share, 2**18), max(200, 4 * dim) / share))
    return count if count <= 1.5 * wanted else bucket(wanted, 4)


def span_of(dim: int, size: int) -> int:
    """The sample's columns. The rows' span stands in for very many, at the price of knowing no column's unit."""
    return size if dim > max(size, MANY_COLUMNS) else dim


def draw(
    weight: Float[Array, " rows"], size: int, key: PRNGKeyArray, use: Draw
) -> tuple[Int[Array, " size"], Float[Array, " size"], Float[Array, ""]]:
    """Indices, unbiased weights and the `step` of a Poisson sample that fits in `size` slots."""
    if size >= len(weight):
        return jnp.arange(len(weight)), weight, jnp.zeros(())
    too_many = jnp.sum(weight > 0, dtype=float) > size
    step = jnp.where(too_many, weight.sum() / max(size - 8 * math.sqrt(size), size / 4), 0)
    chosen = jax.random.uniform(jax.random.fold_in(key, use), weight.shape) * step < weight
    index = jnp.nonzero(chosen, size=size)[0]
    return index, jnp.where(jnp.arange(size) < chosen.sum(dtype=float), jnp.maximum(weight[index], step), 0), step


@stage("size", "gaps")
def take_sample(
    rows: Rows,
    share: ArrayLike,
    sigma: ArrayLike | None,
    size: int,
    key: PRNGKeyArray,
    *,
    gaps: bool = False,
) -> Sample:
    """The working copy of `rows`. Groups of weight `share` keep their precision.

    Absent rows round its size up to one of a few, so that later stages are compiled less often.
    With `gaps`, a row is usable if at most half of its values are NaN, and those stay NaN.
    """
    rows, sigma = jax.lax.stop_gradient((rows, sigma))
    given = jnp.ones(len(rows.x)) if rows.weight is None else rows.weight
    is_valid = jnp.all((given >= 0) & jnp.isfinite(given)) & (given.max() > 0)
    if sigma is not None:
        is_valid &= jnp.isfinite(sigma) & jnp.greater(sigma, 0)
        sigma = jnp.where(is_valid, sigma, 1)
    most_missing = jnp.asarray(rows.dim / 2) if gaps else None
    magnitude, shares, least = _magnitudes(rows.x, most_missing), given / given.sum(), NEARLY_ALL * share
    finite = jnp.where(jnp.isfinite(magnitude), shares, 0)
    unit = _unit(magnitude, finite, least, sigma)
    large, huge = (jnp.sum(jnp.where(magnitude / unit > limit, finite, 0)) for limit in (LARGE, HUGE))
    total, overflowed = jnp.where(is_valid, given.sum(), jnp.inf), (large >= least) & (huge > 0)
    incomplete = finite.sum() < least
    if gaps:  # nothing is known of a column that no usable row has
        incomplete |= jnp.all(jnp.isnan(rows.x) | (finite[:, None] == 0), axis=0).any()
    else:
        incomplete |= too_many_incomplete(rows.x, shares, rows.dim)
    frame = Frame(unit, None, total, is_valid, incomplete, overflowed, jnp.asarray(rows.dim, float), most_missing)
    sigma = None if sigma is None else sigma / unit

    if size < len(given):
        index, weight, step = draw(frame.clean(rows.x, given)[1], size, key, Draw.SAMPLE)
        index, weight = replicate((index, weight), rows.x)
        x = replicate(frame.clean(rows.x[index], None)[0], rows.x)
    else:
        (x, weight), index, step = frame.clean(rows.x, given), jnp.arange(size), jnp.zeros(())
    if span_of(x.shape[1], size) < x.shape[1]:
        if gaps:  # the span needs whole rows
            x = jnp.where(jnp.isnan(x), jnp.nan_to_num(jnp.nanmean(x, axis=0, where=weight[:, None] > 0)), x)
        # QR's error is relative to each row's own length, so huge rows cost the others no precision.
        frame = dataclasses.replace(frame, basis=factorise(jnp.linalg.qr, x.T)[0])
    extra = max(bucket(size, 1 if size <= 2048 else 4), 256) - size
    x = jnp.pad(frame.project(x), ((0, extra), (0, 0)))
    return Sample(x, jnp.pad(weight, (0, extra)), jnp.pad(index, (0, extra)), step, sigma, frame)


def too_many_incomplete(x: Float[Array, "rows dim"], shares: Float[Array, " rows"], dim: ArrayLike) -> Bool[Array, ""]:
    """Whether many rows lack only some of their `dim` values. They are likely to be real, so this is reported."""
    missing = map_rows(lambda x: jnp.sum(~jnp.isfinite(x), axis=1, dtype=float), x)
    return jnp.sum(shares, where=(missing > 0) & (missing < dim)) > MOST_INCOMPLETE + 1e-6


def _magnitudes(x: Float[Array, "rows dim"], most_missing: Array | None) -> Float[Array, " rows"]:
    """Each row's largest absolute value, or infinity if it has too many NaN. In blocks, so that `x` is not copied."""

    def for_block(x: Array) -> Array:
        too_many = jnp.isnan(x).sum(1, dtype=float) > (0 if most_missing is None else most_missing)
        return jnp.where(too_many, jnp.inf, jnp.where(jnp.isnan(x), 0, jnp.abs(x)).max(1))

    return map_rows(for_block, jax.lax.stop_gradient(x))


def _unit(
    magnitude: Float[Array, " rows"], weight: Float[Array, " rows"], least: ArrayLike, sigma: ArrayLike | None
) -> Float[Array, ""]:
    """A power of two near the median row's magnitude, moved so that no group of weight `least` overflows or underflows.

    If the largest and the smallest such group are too far apart for any unit, the unit nearest to 1 is taken, so that
    junk cannot push rows of ordinary size out of range. A given `sigma` is always kept in range.
    """
    weight = jnp.where(magnitude > 0, weight, 0)
    total = weight.sum()
    masses = jnp.stack([jnp.minimum(least, NEARLY_ALL * total), total / 2, total - NEARLY_ALL * least])
    small, middle, large = weighted_quantiles(magnitude[:, None], weight, masses)
    middle = jnp.where(total > 0, middle, 1)
    if sigma is None:  # a group may be a million times tighter than it is far from zero
        lowest, highest = large / LARGE, jnp.where(total > 0, 1e6 * small, 1)
        unit = jnp.where(lowest <= highest, jnp.clip(middle, lowest, highest), jnp.clip(1, highest, lowest))
    else:
        unit = jnp.clip(jnp.maximum(middle, large / LARGE), sigma / LARGE, sigma * LARGE)
    return jnp.ldexp(1.0, jnp.frexp(jnp.clip(unit, 2.0**-100, 2.0**100))[1])
