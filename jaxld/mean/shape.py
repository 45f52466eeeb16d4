"""The filter without a sigma: the inliers' shape and the choice of rows, each improving the other in turn."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.blocks import map_rows
from jaxld._core.linalg import HUGE, divide, dot, factorise, normalise, root, squared_norm
from jaxld._core.noise import choose, noise
from jaxld._core.sample import span_of
from jaxld._core.shapes import Shapes
from jaxld._core.stats import DENSE, average, effective_count, principal_axes, quantile, squares_from

FLAT = RANK = REACH = shrunk_axes = None
from jaxld.mean.filter import spectral_filter
from jaxld.mean.start import first_guess
from jaxld.mean.units import measure_columns

PASSES = 3  # a strict one in the columns' units, and lenient ones in the shape of the rows that were kept
ROWS_PER_AXIS = 8  # where a full covariance would have under two rows for each column
PILOT = 1024  # rows from which directions are found
DIRECTIONS = 8  # each starts at a row, and goes to a nearby clump if there is one
PURSUIT_STEPS = 8
GROWTH_STEPS = 10  # on a line, each step widens the ball by half, and it starts a tenth as wide as its group
DOUBT = 100  # rows; with each so many, the filter may take `eps` more than it was told of
FEW = 5  # rows; fewer show no spread, and may be one heavy row
PLAINLY = 2  # times the reach
SKEW = 8  # over the columns, added to the least reach: in few, one long tail is most of a distance
LEAST_REACH = 1.25  # times the typical distance; in many columns, a Gaussian's own distances would hardly vary


def filter_any_shape(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], one: Array, eps: ArrayLike, key: PRNGKeyArray
) -> tuple[Bool[Array, " rows"], Shapes]:
    """The rows to keep, which are never a minority, and their covariance. `one` is 1 in the units of `x`."""
    (count, dim), keys = x.shape, list(jax.random.split(key, 3))
    median, scales, units, widths = measure_columns(x, weight, one, eps, keys[0])
    exact = jnp.clip((x - median[None]) / units[None], -HUGE, HUGE)
    both = jnp.stack([exact + (widths / units)[None] * (noise(keys[1], x.shape) - 0.5), exact])
    in_columns, basis = jnp.max(jnp.abs(exact) * (units / scales)[None], axis=1), None
    if span_of(dim, count) < dim:  # the rows' Gram matrix is then all that there is to know
        basis = factorise(jnp.linalg.qr, both[0].T)[0]
        both = dot(both, basis)

    least = jnp.maximum(weight.sum() / 2, 1 - eps * (1 + effective_count(weight) / DOUBT))
    safe = jnp.maximum(1 - 1.5 * eps, jnp.minimum(1 - eps, 0.6))  # the most outlying rows are not all junk

    def one_pass(turn: Array, state: tuple[Array, Shapes]) -> tuple[Array, Shapes]:
        start_key, filter_key, pursuit_key, shape_key = jax.random.split(jax.random.fold_in(keys[2], turn), 4)
        y = jnp.clip(state[1].take(0).whiten(both[0]), -HUGE, HUGE)
        centre, suspect = first_guess(y, weight, eps, start_key)
        near = jnp.where(_within_reach(y, weight, centre, suspect, eps), weight, 0)
        budget = jnp.maximum(near.sum() - least, 0)
        kept = spectral_filter(y, near, centre, budget, None, dim, filter_key, suspect=suspect, lenient=turn > 0).weight
        # Junk that is still there would hide in a shape of its own making, so the next one rests on the safest rows.
        voice, last = jnp.where(suspect, 0, kept), turn == PASSES - 1
        outlying = jnp.maximum(in_columns, _outlyingness(y, voice, pursuit_key))
        safest = jnp.where(last, kept, jnp.where(outlying <= 0.99 * quantile(outlying, voice, safe), voice, 0))
        return kept > 0, _shape_of(both[last.astype(int)], safest, dim, shape_key)

    blank = jax.eval_shape(lambda: _shape_of(both[0], weight, dim, key))
    ones = jax.tree.map(jnp.ones_like, blank)
    keep, shapes = jax.lax.fori_loop(0, PASSES, one_pass, (weight > 0, ones.with_rank(len(blank.basis))))
    return keep, dataclasses.replace(
        shapes, units=units, basis=shapes.basis if basis is None else dot(shapes.basis, basis.T)
    )


def _within_reach(
    y: Float[Array, "rows dim"], weight: Array, centre: Array, suspect: Bool[Array, " rows"], eps: ArrayLike
) -> Bool[Array, " rows"]:
    """A ball about the nearer half of the rows, grown until it holds its own tail, however long that is."""
    distance, voice = root(squares_from(y, centre)), jnp.where(suspect, 0, weight)

    def grow(_: Array, reach: Array) -> Array:
        inside = jnp.where(distance <= reach, voice, 0)
        shares = divide(inside, inside.sum())
        typical = dot(shares, distance)
        deviation = root(jnp.sum(shares * (distance - typical) ** 2, where=shares > 0))
        return jnp.maximum(reach, jnp.maximum(typical + REACH * deviation, (LEAST_REACH + SKEW / y.shape[1]) * typical))

    reach = jax.lax.fori_loop(0, GROWTH_STEPS, grow, quantile(distance, voice, voice.sum() / 2))
    # More than `eps` goes only if it is plainly beyond that, and if the rest are enough to show it.
    allowed = quantile(distance, weight, 0.999 * jnp.minimum(1 - eps, weight.sum()))
    plain = jnp.where(effective_count(jnp.where(distance <= reach, weight, 0)) >= FEW, PLAINLY * reach, jnp.inf)
    reach = jnp.maximum(reach, jnp.minimum(jnp.where(reach < allowed, LEAST_REACH * allowed, 0), plain))
    return distance <= jnp.maximum(reach, quantile(distance, weight, weight.sum() / 2))


def _outlyingness(
    y: Float[Array, "rows dim"], weight: Float[Array, " rows"], key: PRNGKeyArray
) -> Float[Array, " rows"]:
    """Stahel and Donoho's, in median deviations, along the directions in which the rows are most skewed."""
    pilot = y[choose(weight, PILOT, key)]
    centred = pilot - pilot.mean(0, keepdims=True)

    def turn(_: Array, directions: Array) -> Array:
        return normalise(dot(normalise(dot(directions, centred.T)) ** 2, centred))

    directions = jax.lax.fori_loop(0, PURSUIT_STEPS, turn, normalise(centred[:DIRECTIONS]))
    along = dot(directions, pilot.T)
    middle = jnp.median(along, axis=1, keepdims=True)
    deviation = jnp.median(jnp.abs(along - middle), axis=1, keepdims=True)
    return map_rows(lambda y: divide(jnp.abs(dot(directions, y.T) - middle), deviation).max(0), y)


def _shape_of(y: Float[Array, "rows span"], weight: Float[Array, " rows"], dim: int, key: PRNGKeyArray) -> Shapes:
    """Full where the rows allow. Otherwise full along their principal axes, and round across those."""
    count, span = y.shape
    rank = span if 2 * dim <= count and dim <= DENSE else max(min(count // ROWS_PER_AXIS, RANK, span), 1)
    shares, centre = divide(weight, weight.sum()), average(y, weight)
    y = jnp.where(weight[:, None] > 0, y - centre[None], 0)
    basis = jnp.eye(span) if rank == span else principal_axes(y, shares, jnp.zeros(span), rank, key)[2]
    along = y.T if rank == span else map_rows(lambda y: dot(basis, y.T), y)
    axes, variances = shrunk_axes(along, jnp.minimum(shares * effective_count(weight), 1))
    across = (dot(shares, squared_norm(y)) - dot(shares, squared_norm(along.T))) / max(dim - rank, 1)
    residual = jnp.maximum(across, FLAT * variances.max())
    fields = jnp.ones(span), basis, (axes.T * jnp.sqrt(variances)[:, None])[None], residual[None]
    return Shapes(*fields, jnp.asarray(dim - rank, float), jnp.ones(()))
