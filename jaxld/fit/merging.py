"""From cells to groups: join them in order of average overlap, unless a valley in the density parts them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import paste, sum_by_label
from jaxld._core.linalg import dot, peak, squared_norm
from jaxld._core.stage import either, stage
from jaxld.fit.batch import Batch
from jaxld.fit.cells import HEAVY, SLACK
from jaxld.fit.space import Space
from jaxld.fit.state import Fit
from jaxld.fit.valleys import compare

PAIRS = 4  # tested at a time; most passes have no more, and an empty place costs as much as a full one
TOUCHING = 0.002  # of the lighter group, or the least weight if that is less: long classes meet only at their ends
MINGLED = 0.2  # two like Gaussians that overlap more have no valley; a dip in their rows is a third cell's doing
LINKAGE = 1.25  # 1 is average linkage; with more, small groups join first, and valleys are sought between whole ones
REFUSALS = 4  # a group that valleys part from so many of its nearest is not tested against farther ones


class Rule(NamedTuple):
    """When two groups stay apart."""

    least: ArrayLike  # a lighter group joins without a test
    separation: ArrayLike  # in deviations: groups this far apart need no valley
    required: ArrayLike  # if positive, heavy groups are joined down to this many, valleys or not


class _State(NamedTuple):
    owner: Int[Array, " cells"]
    overlap: Float[Array, "cells cells temperatures"]  # at the space's temperature, and as it is
    parted: Bool[Array, "cells cells"]  # until either grows: among many small groups, some valleys are chance
    busy: Bool[Array, ""]


class Overlap(NamedTuple):
    """The evidence that each cell has in each other's rows, at the space's temperature and as it is."""

    table: Float[Array, "cells cells temperatures"]
    touching: Bool[Array, ""]  # whether any cell has enough to be joined


@stage()
def overlap_of(batch: Batch, space: Space, fit: Fit) -> Overlap:
    temperatures = (space.temperature, 1) if len(space.basis) else (1,)

    def measure(block: Array, table: Array) -> Array:
        logs = fit.live_scores(block) - fit.total
        odds = jnp.concatenate([jnp.exp(logs / each) for each in temperatures])
        sums = sum_by_label((odds * batch.evidence).T, fit.label, fit.slots)
        return paste(table, sums.reshape(fit.slots, -1, fit.block).transpose(2, 0, 1), block * fit.block)

    table = jax.lax.fori_loop(0, fit.blocks(fit.live), measure, jnp.zeros((fit.slots, fit.slots, len(temperatures))))
    shared, fewer = table[..., 0] + table[..., 0].T, jnp.minimum(fit.cells.counts[:, None], fit.cells.counts)
    touching = (shared >= 2 * TOUCHING * fewer) & (fewer > 0) & ~jnp.eye(fit.slots, dtype=bool)
    return Overlap(table, touching.sum(dtype=float) > 0)


def join(batch: Batch, space: Space, fit: Fit, overlap: Overlap, rule: Rule, owner: Any) -> Int[Array, " cells"]:
    """Each cell's group, which is named after one of its cells. `owner` gives the groups to start from."""
    return either(
        bool(rule.required) or overlap.touching,
        lambda: _join(batch, space, fit, overlap.table, rule, owner),
        lambda: owner,
    )


@stage()
def _join(batch: Batch, space: Space, fit: Fit, overlap: Array, rule: Rule, owner: Array) -> Int[Array, " cells"]:
    slots, slot = fit.slots, jnp.arange(fit.slots)

    def pooled(owner: Array, table: Array) -> Array:
        return sum_by_label(sum_by_label(table, owner, slots).swapaxes(0, 1), owner, slots)

    def one_pass(state: _State) -> _State:
        mass, count = (sum_by_label(each, state.owner, slots) for each in (fit.cells.mass, fit.cells.counts))
        lighter, spare = jnp.minimum(mass[:, None], mass), jnp.sum(mass >= HEAVY * batch.share) - rule.required
        tested, retired = lighter >= rule.least, state.parted.sum(1) >= REFUSALS
        overlap, fewer = state.overlap[..., 0], jnp.minimum(count[:, None], count)
        mingled = (state.overlap[..., -1] >= MINGLED * fewer) & ~(state.parted & (batch.widest < jnp.inf))
        touching = overlap >= TOUCHING * jnp.minimum(fewer, batch.share * batch.evidence.sum())
        allowed = mingled | (touching & ~state.parted & ~(tested & retired[:, None] & retired))
        forced = (lighter >= HEAVY * batch.share) & jnp.greater(rule.required, 0)
        allowed = jnp.where(forced, spare > 0, allowed) & (lighter > 0) & (slot[:, None] != slot)
        affinity, partner = peak(jnp.where(allowed, overlap / jnp.outer(count**LINKAGE, count**LINKAGE), 0))

        # Pairs that are each other's first choice can be joined at once, in the order that one at a time would give.
        affinity = jnp.where((partner[partner] == slot) & (slot < partner), affinity, 0)
        forced, tested = forced[slot, partner], (tested & ~mingled)[slot, partner]
        doubtful = (affinity > 0) & ~forced & (tested | (batch.widest < jnp.inf))
        first = jax.lax.top_k(jnp.where(doubtful, affinity, 0), PAIRS)[1]

        def are_apart() -> Array:
            members = jnp.append(state.owner, slots)[fit.label] == jnp.stack([first, partner[first]])[..., None]
            valley, separation, spread = compare(batch, space, members)
            return tested[first] & (valley | (separation > rule.separation)) | (spread > SLACK * batch.widest)

        apart, chosen = jax.lax.cond(doubtful.any(), are_apart, lambda: doubtful[first]), slot[:, None] == first
        joined = jnp.where(doubtful, jnp.any(chosen & ~apart, axis=1), ~forced | (slot == jnp.argmax(affinity)))
        joined &= affinity > 0
        went = jnp.where(joined[partner] & (partner[partner] == slot), partner, slot)
        parted = (doubtful & jnp.any(chosen & apart, axis=1))[:, None] & (partner[:, None] == slot)
        parted = (state.parted | parted | parted.T) & ~joined[went] & ~joined[went, None]
        return _State(went[state.owner], pooled(went, state.overlap), parted, affinity.max() > 0)

    # Where the overlap underflows, the distance still says which pair a required count should join.
    centres, counts = fit.cells.centres - space.rows.pivot, fit.cells.counts
    lengths = squared_norm(centres)
    squares = jnp.maximum(lengths[:, None] + lengths - 2 * dot(centres, centres.T), 0)
    faint = 1e-20 * counts[:, None] * counts / (1 + squares / (1e-6 * dot(counts, lengths) / counts.sum() + 1e-24))
    overlap = pooled(owner, overlap + faint[..., None])
    start = _State(owner, (overlap + overlap.swapaxes(0, 1)) / 2, jnp.zeros((slots, slots), bool), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.busy, one_pass, start).owner
