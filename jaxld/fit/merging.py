"""From cells to groups: join them in order of average overlap, unless a valley in the density parts them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import cut, paste
from jaxld._core.linalg import divide, dot, peak, root, squared_norm
from jaxld._core.stage import stage
from jaxld.fit.batch import Batch
from jaxld.fit.cells import HEAVY, SLACK
from jaxld.fit.em import BLOCK, Fit
from jaxld.fit.space import Space

PAIRS = 8  # tested at a time
TOUCHING = 0.002  # of the lighter group's rows; with less overlap, the valley is plain without a test
SIGNIFICANT = 2.5  # standard errors, for the deepest of a few dozen overlapping windows
REFUSALS = 4  # a group that valleys part from so many of its nearest is not tested against farther ones
BINS = 42  # across twice the gap between two centres


class Rule(NamedTuple):
    """When two groups stay apart."""

    least: ArrayLike  # a lighter group joins without a test
    separation: ArrayLike  # in deviations: groups this far apart need no valley
    count: ArrayLike  # if positive, heavy groups are joined down to this many, valleys or not


class _State(NamedTuple):
    owner: Int[Array, " cells"]
    overlap: Float[Array, "cells cells"]
    parted: Bool[Array, "cells cells"]  # and so are the unions, or one doubtful join would bridge them all
    busy: Bool[Array, ""]


@stage()
def join(batch: Batch, space: Space, fit: Fit, rule: Rule, owner: Int[Array, " cells"]) -> Int[Array, " cells"]:
    """Each cell's group, which is named after one of its cells. `owner` gives the groups to start from."""
    slots, slot = fit.slots, jnp.arange(fit.slots)

    def pooled(owner: Array, table: Array) -> Array:
        return jax.ops.segment_sum(jax.ops.segment_sum(table, owner, slots).T, owner, slots)

    def one_pass(state: _State) -> _State:
        mass, count = (jax.ops.segment_sum(each, state.owner, slots) for each in (fit.cells.mass, fit.cells.count))
        lighter, spare = jnp.minimum(mass[:, None], mass), jnp.sum(mass >= HEAVY * batch.share) - rule.count
        tested, retired = lighter >= rule.least, state.parted.sum(1) >= REFUSALS
        touching = state.overlap >= TOUCHING * jnp.minimum(count[:, None], count)
        allowed = touching & ~state.parted & ~(tested & retired[:, None] & retired)
        forced = (lighter >= HEAVY * batch.share) & jnp.greater(rule.count, 0)
        allowed = jnp.where(forced, spare > 0, allowed) & (lighter > 0) & (slot[:, None] != slot)
        affinity, partner = peak(jnp.where(allowed, (state.overlap + 1e-20) / (count[:, None] * count), 0))

        # Pairs that are each other's first choice can be joined at once, in the order that one at a time would give.
        affinity, first = jax.lax.top_k(jnp.where((partner[partner] == slot) & (slot < partner), affinity, 0), PAIRS)
        second, label = partner[first], jnp.append(state.owner, slots)[fit.label]
        forced, tested = forced[first, second], tested[first, second]
        valley, separation, spread = _compare(batch, space, label == jnp.stack([first, second])[..., None])
        apart = ~forced & (tested & (valley | (separation > rule.separation)) | (spread > SLACK * batch.widest))
        joined = (affinity > 0) & ~apart & (~forced | (jnp.arange(PAIRS) == 0))
        went = slot.at[jnp.where(joined, second, slots)].set(first, mode="drop")
        parted = state.parted.at[first, second].max((affinity > 0) & apart)
        parted = pooled(went, (parted | parted.T).astype(jnp.int8 if slots < 12 else float)) > 0
        return _State(went[state.owner], pooled(went, state.overlap), parted, affinity[0] > 0)

    def measure(block: Array, overlap: Array) -> Array:
        odds = jnp.exp((cut(fit.scores, block * BLOCK, BLOCK) - fit.total) / space.temperature) * batch.evidence
        return paste(overlap, jax.ops.segment_sum(odds.T, fit.label, slots).T, block * BLOCK)

    overlap = pooled(owner, jax.lax.fori_loop(0, fit.blocks, measure, jnp.zeros((slots, slots))))
    start = _State(owner, (overlap + overlap.T) / 2, jnp.zeros((slots, slots), bool), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.busy, one_pass, start).owner


def _compare(batch: Batch, space: Space, members: Bool[Array, "2 pairs rows"]) -> tuple[Array, Array, Array]:
    """Whether a valley parts each pair; their separation in deviations; and their union's spread along the gap.

    A valley may lie along Fisher's direction, or outwards from the tighter group. Each row's own pull on the centres
    is taken out, since in many dimensions that alone would open one.
    """
    rows, own = space.rows, members * batch.evidence
    count = jnp.maximum(own.sum(2, keepdims=True), 2)
    shares, second, both = own / count, members[1], own.sum(0)
    centres = dot(shares, rows.offsets)
    products = dot(centres, rows.offsets.T)
    squares = jnp.maximum(squared_norm(centres)[..., None] + rows.lengths - 2 * products, 0)
    pull = batch.evidence * batch.copies * jnp.where(second, 1 / (count[1] - 1), -1 / (count[0] - 1))
    from_own, gap = jnp.where(second, squares[1], squares[0]), centres[1] - centres[0]
    along_gap = products[1] - products[0] - pull * from_own

    fisher = along_gap
    if rank := len(space.basis):
        middles, gap_along = dot(centres + rows.pivot, space.basis.T), dot(gap, space.basis.T)
        offsets = space.along - jnp.where(second[..., None], middles[1, :, None], middles[0, :, None])
        scatter, lengths = dot(offsets.mT * both[:, None], offsets), squared_norm(offsets)
        ridge = jnp.sum(both * lengths, axis=1) / count.sum(0)[:, 0] + 1e-24
        whitened = dot(offsets, jnp.linalg.inv(scatter / ridge[:, None, None] + jnp.eye(rank))) / ridge[:, None, None]
        inside = offsets + jnp.where(second[..., None], gap_along[:, None], 0)
        across = along_gap - dot(gap_along, (space.along - dot(space.basis, rows.pivot)).T) + pull * lengths
        residual = jnp.sum(both * (from_own - lengths), axis=1, keepdims=True)
        direction = jnp.linalg.solve(
            scatter / ridge[:, None, None] + jnp.eye(rank), gap_along[..., None] / ridge[:, None, None]
        )
        fisher = dot(inside, direction)[..., 0] - pull * jnp.sum(whitened * offsets, axis=2)
        fisher += across * divide(space.residual_dim, residual)

    variances = jnp.sum(shares * squares, axis=2, keepdims=True)
    swap = variances[1] < variances[0]
    outwards = jnp.log(
        jnp.where(swap, squares[1], squares[0]) * jnp.where(second == swap, 1 + jnp.abs(pull), 1) ** 2 + 1e-30
    )
    places = jnp.stack([fisher, jnp.where(swap, -outwards, outwards), along_gap])
    ends = jnp.sum(shares[:, None] * places, axis=3, keepdims=True)
    distance = ends[1] - ends[0]
    within = jnp.sum(both * (places - jnp.where(second, ends[1], ends[0])) ** 2, axis=2) / count.sum(0)[:, 0]
    depths = jax.vmap(jax.vmap(_depth), (0, None))(divide(places - ends[0], distance)[:2], both)
    nested = variances.max(0) > 1.5 * variances.min(0)
    valley = (depths[0] > SIGNIFICANT) | ((depths[1] > SIGNIFICANT) & nested[:, 0])

    part, distance = (count[0] / count.sum(0))[:, 0], jnp.maximum(distance[..., 0], 0)
    spread = root(divide(within[2] + part * (1 - part) * distance[2] ** 2, squared_norm(gap)))
    return valley, divide(distance[0], root(within[0])), spread


def _depth(place: Float[Array, " rows"], evidence: Float[Array, " rows"]) -> Float[Array, ""]:
    """The deepest dip, in standard errors, among rows whose two groups are centred at 0 and 1."""
    bins = jnp.clip(jnp.floor((place + 0.5) * BINS / 2), -1, BINS).astype(int)
    windows = jnp.abs(jnp.arange(BINS)[:, None] - jnp.arange(5, BINS - 5)) <= jnp.array([2, 5])[:, None, None]
    counts = dot(jax.ops.segment_sum(evidence, bins, BINS), windows.astype(place.dtype))
    peaks = jnp.minimum(jax.lax.cummax(counts, axis=1), jax.lax.cummax(counts, axis=1, reverse=True))
    return jnp.max((peaks - counts) / jnp.sqrt(peaks + counts + 1))
