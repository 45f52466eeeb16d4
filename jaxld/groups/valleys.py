"""Join pieces into groups wherever no density valley parts them, so that an elongated class stays whole."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._linalg import divide, squared_norm
from jaxld.groups.members import Members
from jaxld.groups.pieces import Pieces, assign, fold_blocks, gate, join_pairs
from jaxld.groups.search import Field, row_mass

NEIGHBOURS = 4
ROWS = 512  # from each side of a pair
BINS = 24
MUCH_WIDER = 5.0  # in standard deviations: a background, not a part of the same class


class Groups(NamedTuple):
    """`owner[p]` is the slot of `whole` that holds the union of piece p's group."""

    whole: Pieces
    owner: Int[Array, " slots"]


class _State(NamedTuple):
    groups: Groups
    grain: Float[Array, " slots"]  # the mean log variance of a group's pieces
    merging: Bool[Array, ""]


@jax.jit
def join_across_ridges(field: Field, pieces: Pieces, widest: ArrayLike) -> Groups:
    """Merge neighbouring groups, nearest first, until valleys part them all or a union would spread past `widest`."""
    slots, label = pieces.slots, assign(pieces, field.x, gate(pieces.dim))

    def one_pass(state: _State) -> _State:
        (whole, owner), grain = state.groups, state.grain
        members = Members.of(jnp.append(owner, slots)[label], field.weight, slots)

        def update(best: tuple[Array, Array], own: Array, block: Pieces) -> tuple[Array, Array]:
            gaps = block.distances(jnp.where(whole.mass[:, None] > 0, whole.centre, block.centre[0]))
            part = divide(block.mass[:, None], block.mass[:, None] + whole.mass)
            along = part * block.variance[:, None] + (1 - part) * whole.variance + part * (1 - part) * gaps
            alike = jnp.abs(grain[own][:, None] - grain) <= 2 * jnp.log(MUCH_WIDER)
            allowed = (block.mass[:, None] > 0) & (whole.mass > 0) & (own[:, None] != jnp.arange(slots)) & alike
            nearness, others = jax.lax.top_k(jnp.where(allowed & (along <= widest**2), -gaps, -jnp.inf), NEIGHBOURS)

            def test(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                pairs = jnp.stack([jnp.full(NEIGHBOURS, own[i]), others[i]], axis=1)
                parted = jax.vmap(lambda pair: _has_valley(field, members, whole, pair))(pairs)
                cost = jnp.where(parted, jnp.inf, -nearness[i])
                return best[0].at[own[i]].set(others[i, cost.argmin()]), best[1].at[own[i]].set(cost.min())

            live = jnp.argsort(block.mass <= 0)
            return jax.lax.fori_loop(0, jnp.sum(block.mass > 0), lambda i, best: test(live[i], best), best)

        partner, cost = fold_blocks(update, (jnp.arange(slots), jnp.full(slots, jnp.inf)), whole)
        merged, went = join_pairs(whole, partner, cost)
        grain = divide(jax.ops.segment_sum(whole.mass * grain, went, slots), merged.mass)
        return _State(Groups(merged, went[owner]), grain, jnp.isfinite(cost).any())

    start = _State(Groups(pieces, jnp.arange(slots)), jnp.log(pieces.variance), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.merging, one_pass, start).groups


def _has_valley(field: Field, members: Members, whole: Pieces, pair: Int[Array, "2"]) -> Bool[Array, ""]:
    """Whether the two groups' rows thin out significantly somewhere on the line between their centres."""
    index, weight = members.take(pair, min(ROWS, len(field.x)))
    centres, typical = whole.centre[pair], row_mass(field.weight) * field.copies
    y, line = field.x[index] - centres[:, None], centres[1] - centres[0]
    # In many dimensions a row drags its own centre towards itself, which alone would open a valley; undo that.
    drag = squared_norm(y) / jnp.maximum(whole.mass[pair] / typical - 1, 1)[:, None] * jnp.array([[1], [-1]])
    place = divide(jnp.sum(y * line, axis=-1) + drag, squared_norm(line)) + jnp.arange(2)[:, None]
    bins = jnp.clip(jnp.floor((place + 0.25) / 1.5 * BINS) + 1, 0, BINS + 1).astype(jnp.int32).ravel()
    below = [jnp.cumsum(jnp.bincount(bins, weight.ravel() ** power, length=BINS + 2))[:-1] for power in (1, 2)]

    parted = jnp.asarray(False)
    for width in (2, 4, 7):
        mass, noise = (sums[width:] - sums[:-width] for sums in below)
        left, right = jax.lax.cummax(mass), jax.lax.cummax(mass, reverse=True)
        peak = jnp.minimum(left, right)
        peak_noise = jnp.where(mass == peak[:, None], noise, 0).max(1)
        significant = (peak - mass) ** 2 > 9 * field.copies * (peak_noise + noise)
        parted |= jnp.any(significant & (mass < 0.75 * peak))
        if width == 7:  # groups of a few rows can show nothing significant, but can still be far apart
            parted |= jnp.any(mass < 0.1 * peak)
    return parted
