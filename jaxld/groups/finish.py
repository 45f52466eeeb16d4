"""The last pass: each piece's moments over all of the caller's rows. Derivatives flow through here alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._blocks import sum_by_label, sum_rows
from jaxld._linalg import divide, squared_norm
from jaxld._rows import Rows
from jaxld._sample import Sample
from jaxld.groups.em import Labels
from jaxld.groups.pieces import Pieces, fold_blocks, gate

_BINS_PER_OCTAVE = 64


def outer_distances(
    pieces: Pieces, labels: Labels, weight: Float[Array, " rows"]
) -> tuple[Float[Array, " slots"], Float[Array, " slots"]]:
    """For each piece's rows, a distance extrapolated from their bulk, and the one that holds 99% of them.

    For a Gaussian both land five deviations out; skewed and elongated classes get the room that they use.
    """
    # One histogram for each piece, of 8 octaves about its typical distance.
    shortest = jnp.sqrt(pieces.dim * pieces.variance) / 8
    octaves = jnp.log2(labels.distance / shortest[labels.slot])
    bins = jnp.clip(octaves * _BINS_PER_OCTAVE, 0, 8 * _BINS_PER_OCTAVE - 1).astype(int)
    histograms = jnp.zeros((pieces.slots, 8 * _BINS_PER_OCTAVE)).at[labels.slot, bins].add(weight, mode="drop")

    def read(ends: Array, slots: Array, _: Pieces) -> Array:
        below = jnp.cumsum(histograms[slots], axis=1)
        short = below < jnp.array([0.5, 0.8, 0.99])[:, None, None] * below[:, -1:]
        return ends.at[:, slots].add(jnp.sum(short, axis=-1, dtype=float))

    ends = fold_blocks(read, jnp.ones((3, pieces.slots)), pieces)
    middle, high, most = shortest * 2 ** (ends / _BINS_PER_OCTAVE)
    gaussian = jnp.sqrt(gate(pieces.dim) * pieces.variance)
    return jnp.maximum(middle + 6 * (high - middle), gaussian), jnp.maximum(most, gaussian)


def finish(
    rows: Rows, sample: Sample, pieces: Pieces, label: Int[Array, " size"], label_of: Callable[[Array], Array]
) -> Pieces:
    """Hard averages of each piece's rows, in the caller's dimensions and working units.

    `label` is what `label_of` gives for the sample, and serves in its place if that holds all the rows.
    """
    frame, slots, pivots = sample.frame, pieces.slots, sample.frame.lift(pieces.centre)

    def term(weight: Array, x: Array, label: Array | None = None) -> tuple[Array, ...]:
        x, weight = frame.clean(x, weight)
        label = label_of(frame.project(jax.lax.stop_gradient(x))) if label is None else label
        y = x - pivots[label]
        terms = weight, weight[:, None] * y, weight * squared_norm(y)
        return tuple(sum_by_label(each, label, slots) for each in terms)

    mass, first, second = sum_rows(term, rows.weight, rows.x, *[label[: len(rows.x)]] * sample.whole)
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
