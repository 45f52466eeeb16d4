"""The last pass: each piece's moments over all of the caller's rows. Derivatives flow through here alone."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._linalg import divide, root, squared_norm
from jaxld._rows import Rows
from jaxld._sample import Frame, Sample
from jaxld.groups.pieces import Pieces, Shape, assign, gate

Carry = TypeVar("Carry")
_BINS_PER_OCTAVE = 64


def junk_thresholds(sample: Sample, pieces: Pieces) -> Float[Array, " slots"]:
    """The distance past which a row is junk to each piece, from the spread of its own rows' distances."""
    label = assign(pieces, sample.x, Shape.generous)
    return outer_distances(pieces, sample.x, sample.weight, label)[0]


def outer_distances(
    pieces: Pieces, x: Float[Array, "rows dim"], weight: Float[Array, " rows"], label: Int[Array, " rows"]
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """For each piece's rows, a distance extrapolated from their bulk, and the one that holds 99% of them.

    For a Gaussian both land five deviations out; skewed and elongated classes get the room that they use.
    """
    # One histogram for each piece, of 8 octaves about its typical distance.
    shortest = jnp.sqrt(pieces.dim * pieces.variance) / 8
    octaves = jnp.log2(root(squared_norm(x - pieces.centre[label])) / shortest[label])
    bins = jnp.clip(octaves * _BINS_PER_OCTAVE, 0, 8 * _BINS_PER_OCTAVE - 1).astype(int)
    histograms = jnp.zeros((pieces.slots, 8 * _BINS_PER_OCTAVE)).at[label, bins].add(weight, mode="drop")
    below = jnp.cumsum(histograms, axis=1)
    ends = jnp.sum(below < jnp.array([0.5, 0.8, 0.99])[:, None, None] * below[:, -1:], axis=-1) + 1
    middle, high, most = shortest * 2 ** (ends / _BINS_PER_OCTAVE)
    gaussian = jnp.sqrt(gate(pieces.dim) * pieces.variance)
    return jnp.maximum(middle + 6 * (high - middle), gaussian), jnp.maximum(most, gaussian)


def claim(pieces: Pieces, thresholds: Float[Array, " slots"], x: Float[Array, "rows dim"]) -> Int[Array, " rows"]:
    """The piece that explains each row best, if the row is within its threshold; else `pieces.slots`."""
    return within(pieces, thresholds, x, assign(pieces, x, Shape.generous))


def within(pieces: Pieces, thresholds: Array, x: Float[Array, "rows dim"], label: Array) -> Int[Array, " rows"]:
    """`label`, with `pieces.slots` for the rows beyond their piece's threshold."""
    return jnp.where(root(squared_norm(x - pieces.centre[label])) <= thresholds[label], label, pieces.slots)


def _fold_rows(update: Callable[[Carry, Array, Array], Carry], start: Carry, rows: Rows, frame: Frame) -> Carry:
    """Pass all the caller's rows, cleaned, through `update(carry, x, weight)` in blocks that fit the cache.

    A block takes equally from each device's rows, so sharded data stays where it is.
    """
    count, dim = rows.x.shape
    lanes = math.gcd(count, jax.device_count())
    length = count // lanes
    blocks = -(-length // max(2**19 // dim, 1024))
    size = min(-(-length // (1024 * blocks)) * 1024, length)
    blocks = -(-length // size)

    def step(carry: Carry, first: Array) -> tuple[Carry, None]:
        begin = jnp.minimum(first, length - size)  # the last block overlaps the one before it

        def cut(array: Array) -> Array:
            block = jax.lax.dynamic_slice_in_dim(array.reshape(lanes, length, *array.shape[1:]), begin, size, axis=1)
            return block.reshape(lanes * size, *array.shape[1:])

        x, weight = frame.clean(*jax.tree.map(cut, (rows.x, rows.weight)))
        return update(carry, x, jnp.where(jnp.tile(begin + jnp.arange(size) >= first, lanes), weight, 0)), None

    return jax.lax.scan(step, start, size * jnp.arange(blocks))[0]


def finish(rows: Rows, frame: Frame, pieces: Pieces, label_of: Callable[[Array], Array]) -> Pieces:
    """Hard averages of the rows that `label_of` gives to each piece, in the caller's dimensions and working units."""
    slots, pivots = pieces.slots, frame.lift(pieces.centre)

    def add(sums: tuple[Array, ...], x: Array, weight: Array) -> tuple[Array, ...]:
        label = label_of(frame.project(jax.lax.stop_gradient(x)))
        y = x - pivots[label]
        terms = weight, weight[:, None] * y, weight * squared_norm(y)
        return tuple(old + jax.ops.segment_sum(term, label, slots) for old, term in zip(sums, terms, strict=True))

    mass, first, second = _fold_rows(add, (jnp.zeros(slots), jnp.zeros_like(pivots), jnp.zeros(slots)), rows, frame)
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
