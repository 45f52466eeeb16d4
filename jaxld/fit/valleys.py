"""The one merge test: whether the rows of two groups thin out between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, dot, factorise, root, squared_norm
from jaxld.fit.batch import Batch
from jaxld.fit.space import Space

SIGNIFICANT = 2.5  # standard errors, for the deepest of a few dozen overlapping windows
BINS = 42  # across twice the gap between two centres
WINDOWS = 2, 5  # bins to each side: a quarter of the gap, and a half
NESTED = 1.5  # the ratio of variances from which one group may lie inside the other


class Comparison(NamedTuple):
    valley: Bool[Array, " pairs"]
    separation: Float[Array, " pairs"]  # in deviations, along Fisher's direction
    spread: Float[Array, " pairs"]  # of the union, along the gap


def compare(batch: Batch, space: Space, members: Bool[Array, "2 pairs rows"]) -> Comparison:
    """A valley may lie along Fisher's direction, or outwards from the tighter group.

    Each row's own pull on the centres is taken out, since in many dimensions that alone would open one.
    """
    rows, own = space.rows, members * batch.evidence
    count = jnp.maximum(own.sum(2, keepdims=True), 2)
    shares, second, both, together = own / count, members[1], own.sum(0), count.sum(0)[:, 0]
    centres = dot(shares, rows.offsets)
    products = dot(centres, rows.offsets.T)
    squares = jnp.maximum(squared_norm(centres)[..., None] + rows.lengths - 2 * products, 0)
    pull = batch.evidence * batch.copies * jnp.where(second, 1 / (count[1] - 1), -1 / (count[0] - 1))
    from_own, gap = jnp.where(second, squares[1], squares[0]), centres[1] - centres[0]
    fisher = along_gap = products[1] - products[0] - pull * from_own

    if rank := len(space.basis):
        along, middles = space.along, dot(centres, space.basis.T)
        offsets, gap_along = along - jnp.where(second[..., None], *middles[::-1, :, None]), middles[1] - middles[0]
        lengths = squared_norm(offsets)
        ridge = (jnp.sum(both * lengths, axis=1) / together + 1e-24)[:, None, None]  # a round row for each dimension
        pooled = dot(offsets.mT * both[:, None], offsets) / ridge + jnp.eye(rank)
        inverse = jax.vmap(factorise, (None, 0))(jnp.linalg.inv, pooled) / ridge
        fisher = dot(dot(gap_along[:, None], inverse)[:, 0], along.T) - pull * jnp.sum(
            dot(offsets, inverse) * offsets, 2
        )
        across = along_gap - dot(gap_along, along.T) + pull * lengths
        fisher += across * divide(space.residual_dim, jnp.sum(both * (from_own - lengths), axis=1, keepdims=True))

    variances = jnp.sum(shares * squares, axis=2, keepdims=True)
    swap, nested = variances[1] < variances[0], variances.max(0) > NESTED * variances.min(0)
    outwards = jnp.where(swap, squares[1], squares[0]) * jnp.where(second == swap, 1 + jnp.abs(pull), 1) ** 2
    places = jnp.stack([fisher, jnp.where(swap, -1, 1) * jnp.log(outwards + 1e-30), along_gap])
    ends = jnp.sum(shares[:, None] * places, axis=3, keepdims=True)
    within = jnp.sum(both * (places - jnp.where(second, ends[1], ends[0])) ** 2, axis=2) / together
    depths = jax.vmap(jax.vmap(_depth), (0, None))(divide(places - ends[0], ends[1] - ends[0])[:2], both)

    part, distance = count[0, :, 0] / together, jnp.maximum(ends[1] - ends[0], 0)[..., 0]
    bar = SIGNIFICANT + 1 / space.dim**2  # on a line, cells settle on either side of every chance dip
    return Comparison(
        valley=(depths[0] > bar) | ((depths[1] > bar) & nested[:, 0]),
        separation=divide(distance[0], root(within[0])),
        spread=root(divide(within[2] + part * (1 - part) * distance[2] ** 2, squared_norm(gap))),
    )


def _depth(place: Float[Array, " rows"], evidence: Float[Array, " rows"]) -> Float[Array, ""]:
    """The deepest dip, in standard errors, among rows whose two groups are centred at 0 and 1."""
    bins, middles = jnp.clip(jnp.floor((place + 0.5) * BINS / 2), -1, BINS), jnp.arange(WINDOWS[1], BINS - WINDOWS[1])
    windows = jnp.abs(jnp.arange(BINS)[:, None] - middles) <= jnp.array(WINDOWS)[:, None, None]
    counts = dot(sum_by_label(evidence, bins.astype(int), BINS), windows.astype(place.dtype))
    peaks = jnp.minimum(jax.lax.cummax(counts, axis=1), jax.lax.cummax(counts, axis=1, reverse=True))
    return jnp.max((peaks - counts) / jnp.sqrt(peaks + counts + 1))
