"""The one merge test: whether the rows of two groups thin out between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, dot, factorise, root, squared_norm
from jaxld._core.stats import dips
from jaxld.fit.batch import Batch
from jaxld.fit.space import RANK, Space

SIGNIFICANT = 2.4  # standard errors, for the deepest of a few dozen overlapping windows
FLEXIBLE = 0.2  # more of them at full rank, where a clean class would otherwise split in one draw of twenty
RIPPLE = 0.07  # of a density; however many its rows, a valley must then be a sixth deep, or flat classes would split
BINS = 42  # across twice the gap between two centres
WINDOWS = 2, 5  # bins to each side: a quarter of the gap, and a half
NESTED = 1.5  # the ratio of variances from which one group may lie inside the other
ALIKE = 8  # rows for each dimension, by which two groups' covariances are drawn to their pooled one
GENTLEST = 0.25  # of the mean squared slope; a smaller one would open a valley at the bend of a curved class


class Comparison(NamedTuple):
    valley: Bool[Array, " pairs"]
    separation: Float[Array, " pairs"]  # in deviations, along Fisher's direction
    spread: Float[Array, " pairs"]  # of the union, along the gap


def compare(batch: Batch, space: Space, members: Bool[Array, "2 pairs rows"]) -> Comparison:
    """A valley may lie along the boundary between two groups, or outwards from the tighter one.

    Each row's own pull on the fit is taken out, since in many dimensions that alone would open one.
    """
    rows, own = space.rows, members * batch.evidence
    count = jnp.maximum(own.sum(2, keepdims=True), 2)
    shares, second, both, together = own / count, members[1], own.sum(0), count.sum(0)[:, 0]
    centres = dot(shares, rows.offsets)
    products = dot(centres, rows.offsets.T)
    squares = jnp.maximum(squared_norm(centres)[..., None] + rows.lengths - 2 * products, 0)
    pull = batch.evidence * batch.copies * jnp.where(second, 1 / (count[1] - 1), -1 / (count[0] - 1))
    from_own, gap = jnp.where(second, squares[1], squares[0]), centres[1] - centres[0]
    margin = fisher = along_gap = products[1] - products[0] - pull * from_own

    if len(space.basis):
        middles = dot(centres, space.basis.T)
        offsets = space.along.T - jnp.where(second[:, None], *middles[::-1, ..., None])
        offsets = jnp.where(both[:, None] > 0, offsets, 0)  # a far row's powers could overflow
        lengths, gap_along = jnp.sum(offsets**2, axis=1), middles[1] - middles[0]
        across = along_gap - dot(gap_along, space.along.T) + pull * lengths
        across -= jnp.sum(shares * across, axis=(0, 2))[:, None] / 2
        across *= divide(space.residual_dim * together, jnp.sum(both * (from_own - lengths), axis=1))[:, None]
        fisher, bend, slope = jax.vmap(_log_odds, (0, 0, 1, 0, None))(offsets, gap_along, own, pull, batch.copies)
        fisher, margin = fisher + across, (fisher + across + bend) / slope

    variances = jnp.sum(shares * squares, axis=2, keepdims=True)
    swap, widest = variances[1] < variances[0], variances.max(0)[:, 0]
    # Side by side, two slabs of one Gaussian would show a step outwards, where the tighter one ends on both sides.
    nested = (widest > NESTED * variances.min(0)[:, 0]) & (widest > squared_norm(gap))
    outwards = jnp.where(swap, squares[1], squares[0]) * jnp.where(second == swap, 1 + jnp.abs(pull), 1) ** 2
    places = jnp.stack([margin, jnp.where(swap, -1, 1) * jnp.log(outwards + 1e-30), fisher, along_gap])
    ends = jnp.sum(shares[:, None] * places, axis=3, keepdims=True)
    within = jnp.sum(both * (places - jnp.where(second, ends[1], ends[0]))[2:] ** 2, axis=2) / together
    depths = jax.vmap(jax.vmap(_depth), (0, None))(divide(places - ends[0], ends[1] - ends[0])[:2], both)

    part, distance = count[0, :, 0] / together, jnp.maximum(ends[1] - ends[0], 0)[2:, :, 0]
    # Cells seek out chance dips: on a line by settling on either side, and with many axes by their shapes.
    bar = SIGNIFICANT + 1 / space.dim**2 + FLEXIBLE * (space.rank / RANK) ** 2
    return Comparison(
        valley=(depths[0] > bar) | ((depths[1] > bar) & nested),
        separation=divide(distance[0], root(within[0])),
        spread=root(divide(within[1] + part * (1 - part) * distance[1] ** 2, squared_norm(gap))),
    )


def _log_odds(
    offsets: Float[Array, "rank rows"],
    gap: Float[Array, " rank"],
    own: Float[Array, "2 rows"],
    pull: Array,
    copies: Array,
) -> tuple[Array, Array, Array]:
    """Of two Gaussians, to first order in their covariances' difference: Fisher's term, the bend, and the slope.

    Log odds over their slope are about the distance from the boundary. `offsets` are from each row's own centre.
    """
    identity, count = jnp.eye(len(gap)), jnp.maximum(own.sum(1), 2)
    scatters = dot(offsets * own[:, None], offsets.T)
    ridge = jnp.trace(scatters.sum(0)) / count.sum() + 1e-24  # a round row for each dimension
    variances, axes = factorise(jnp.linalg.eigh, (scatters.sum(0) + ridge * identity) / count.sum())
    whitener = axes.T * jax.lax.rsqrt(jnp.maximum(variances, ridge / count.sum()))[:, None]
    voices = jnp.array([-1, 1]) / (count + ALIKE * len(gap))
    excess = dot(dot(whitener, scatters), whitener.T) - count[:, None, None] * identity
    difference, gap = jnp.sum(voices[:, None, None] * excess, axis=0), dot(whitener, gap)
    offsets = dot(whitener, offsets)

    lengths, places = jnp.sum(offsets**2, axis=0), offsets + jnp.sign(pull) / 2 * gap[:, None]
    turn = dot(difference, places)
    bend = jnp.sum(turn * places, axis=0) - jnp.trace(difference) - copies * dot(voices, own) * lengths**2
    slopes = jnp.sum((gap[:, None] + turn) ** 2, axis=0)
    slope = jnp.sqrt(slopes + GENTLEST * dot(own.sum(0), slopes) / count.sum() + 1e-24)
    return dot(gap, places) - pull * lengths, bend / 2, slope


def _depth(place: Float[Array, " rows"], evidence: Float[Array, " rows"]) -> Float[Array, ""]:
    """The deepest dip, in standard errors, among rows whose two groups are centred at 0 and 1."""
    bins, middles = jnp.clip(jnp.floor((place + 0.5) * BINS / 2), -1, BINS), jnp.arange(WINDOWS[1], BINS - WINDOWS[1])
    windows = jnp.abs(jnp.arange(BINS)[:, None] - middles) <= jnp.array(WINDOWS)[:, None, None]
    return dips(dot(sum_by_label(evidence, bins.astype(int), BINS), windows.astype(place.dtype)), RIPPLE).max()
