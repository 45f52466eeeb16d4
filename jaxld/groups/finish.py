"""The last pass: each piece's moments over all of the caller's rows. Derivatives flow through here alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._linalg import divide, root, squared_norm
from jaxld._rows import Rows
from jaxld._sample import Sample, fold_rows
from jaxld._stats import quantile
from jaxld.groups.pieces import Pieces, assign, gate


def junk_thresholds(sample: Sample, pieces: Pieces) -> Float[Array, " slots"]:
    """The distance past which a row is junk to each piece, from the spread of its own rows' distances.

    For a Gaussian this lands five deviations out; skewed and elongated classes get the room that they use.
    """
    label = assign(pieces, sample.x, _reach(pieces))
    distance = root(squared_norm(sample.x - pieces.centre[label]))
    mass = jax.ops.segment_sum(sample.weight, label, pieces.slots)
    middle, high = (quantile(distance, sample.weight, part * mass, label) for part in (0.5, 0.8))
    return jnp.maximum(middle + 6 * (high - middle), jnp.sqrt(gate(pieces.dim) * pieces.variance))


def _reach(pieces: Pieces) -> float:
    return 9 * gate(pieces.dim)


def finish(rows: Rows, sample: Sample, pieces: Pieces, thresholds: Float[Array, " slots"]) -> Pieces:
    """Hard averages of the rows that each piece explains best, in the caller's dimensions and working units."""
    frame, slots = sample.frame, pieces.slots
    pivots = frame.lift(pieces.centre)

    def add(sums: tuple[Array, ...], x: Array, weight: Array) -> tuple[Array, ...]:
        seen = frame.project(jax.lax.stop_gradient(x))
        label = assign(pieces, seen, _reach(pieces))
        weight = jnp.where(squared_norm(seen - pieces.centre[label]) <= thresholds[label] ** 2, weight, 0)
        y = x - pivots[label]
        terms = weight, weight[:, None] * y, weight * squared_norm(y)
        return tuple(old + jax.ops.segment_sum(term, label, slots) for old, term in zip(sums, terms, strict=True))

    mass, first, second = fold_rows(add, (jnp.zeros(slots), jnp.zeros_like(pivots), jnp.zeros(slots)), rows, frame)
    move = divide(first, mass[:, None])
    return Pieces(pivots + move, jnp.maximum(divide(second, mass) - squared_norm(move), 0) / frame.dim, mass)


def pool(pieces: Pieces, owner: Int[Array, " slots"]) -> Pieces:
    """The union of the pieces that each slot owns. An owner is one of its own pieces."""

    def total(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, owner, pieces.slots)

    mass = total(pieces.mass)
    part = divide(pieces.mass, mass[owner])
    centre = pieces.centre + total(part[:, None] * (pieces.centre - pieces.centre[owner]))
    variance = total(part * (pieces.variance + squared_norm(pieces.centre - centre[owner]) / pieces.dim))
    return Pieces(centre, variance, mass)
