"""Join pieces into groups wherever no density valley parts them, so that an elongated class stays whole."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._linalg import divide, dot, root, squared_norm
from jaxld._stage import stage
from jaxld._stats import effective_count
from jaxld.groups.field import Field
from jaxld.groups.members import Members
from jaxld.groups.pieces import HEAVY, Pieces, fold_blocks, join_pairs

NEIGHBOURS = 4
ROWS = 512  # from each side of a pair
BINS = 24
MUCH_WIDER = 5.0  # in standard deviations: a background, not a part of the same class


class Groups(NamedTuple):
    """`owner[p]` is the slot of `whole` that holds the union of piece p's group."""

    whole: Pieces
    owner: Int[Array, " slots"]


class _Tests(NamedTuple):
    """Each group's nearest others, and the cost of joining them: infinite across a valley."""

    others: Int[Array, "slots neighbours"]  # negative where the test is out of date
    costs: Float[Array, "slots neighbours"]


class _State(NamedTuple):
    groups: Groups
    grain: Float[Array, " slots"]  # the mean log variance of a group's pieces
    tests: _Tests
    merging: Bool[Array, ""]


@stage()
def join_across_ridges(field: Field, pieces: Pieces, members: Members, widest: ArrayLike) -> Groups:
    """Merge neighbouring groups, nearest first, until valleys part them all or a union would spread past `widest`."""
    slots, slot = pieces.slots, jnp.arange(pieces.slots)

    def one_pass(state: _State) -> _State:
        (whole, owner), grain = state.groups, state.grain
        pooled, centres = members.pooled(owner), whole.anchored(whole.centre)

        def update(tests: _Tests, own: Array, block: Pieces) -> _Tests:
            gaps = block.distances(centres)
            part = divide(block.mass[:, None], block.mass[:, None] + whole.mass)
            along = part * block.variance[:, None] + (1 - part) * whole.variance + part * (1 - part) * gaps
            alike = _alike(field, block, whole, gaps, grain[own][:, None] - grain)
            allowed = (block.mass[:, None] > 0) & (whole.mass > 0) & (own[:, None] != slot) & alike
            nearness, others = jax.lax.top_k(jnp.where(allowed & (along <= widest**2), -gaps, -jnp.inf), NEIGHBOURS)
            others = jnp.where(jnp.isfinite(nearness), others, own[:, None])
            matches = others[:, :, None] == tests.others[own][:, None]
            known = jnp.where(matches, tests.costs[own][:, None], jnp.inf).min(2)
            stale = (jnp.isfinite(nearness) & ~matches.any(2)).ravel()
            queue = jnp.argsort(~stale)

            def test(i: Array, costs: Array) -> Array:
                row, column = jnp.divmod(queue[i], NEIGHBOURS)
                parted = _has_valley(field, pooled, whole, jnp.stack([own[row], others[row, column]]))
                return costs.at[row, column].set(jnp.where(parted, jnp.inf, -nearness[row, column]))

            costs = jax.lax.fori_loop(0, stale.sum(), test, known)
            return _Tests(tests.others.at[own].set(others), tests.costs.at[own].set(costs))

        others, costs = fold_blocks(update, state.tests, whole)
        cost = costs.min(1)
        merged, went = join_pairs(whole, others[slot, costs.argmin(1)], cost)
        grain = divide(jax.ops.segment_sum(whole.mass * grain, went, slots), merged.mass)
        changed = jnp.bincount(went, length=slots) != 1
        outdated = changed[:, None] | changed[others]
        tests = _Tests(jnp.where(outdated, -1, others), jnp.where(outdated, jnp.inf, costs))
        return _State(Groups(merged, went[owner]), grain, tests, jnp.isfinite(cost).any())

    untested = _Tests(jnp.full((slots, NEIGHBOURS), -1), jnp.full((slots, NEIGHBOURS), jnp.inf))
    start = _State(Groups(pieces, slot), jnp.log(pieces.variance), untested, jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.merging, one_pass, start).groups


def _alike(field: Field, block: Pieces, whole: Pieces, gaps: Array, log_ratio: Array) -> Bool[Array, "block slots"]:
    """Whether pairs are near enough in grain to be one class, and not a class and the background.

    A core and its halo may differ more, above all if the core is too light to be a component on its own. A chance
    clump, which is no denser than its surroundings, may differ by any amount.
    """
    own = block[:, None]
    noise = field.typical * whole.dim * (divide(own.variance, own.mass) + divide(whole.variance, whole.mass))
    offset = (gaps - 2 * noise) / jnp.maximum(own.variance, whole.variance)
    light = jnp.where(log_ratio > 0, whole.mass, own.mass) < HEAVY * field.share
    limit = jnp.select([light & (offset < 0.25), offset < _inside(whole.dim)], [12, MUCH_WIDER], 3)
    clump = jnp.sign(own.variance - whole.variance) * (whole.height - own.height) < jnp.log(3)
    # Crumbs give scattered junk a fine grain, but it is still both lighter and much wider than a class.
    widening = jnp.sign(whole.mass - own.mass) * jnp.log(own.variance / whole.variance)
    return (clump | (jnp.abs(log_ratio) <= 2 * jnp.log(limit))) & (widening <= 2 * jnp.log(MUCH_WIDER))


def _inside(dim: int) -> float:
    """A squared distance, in variances, well inside a group: half a deviation in a plane, up to 0.7 radii."""
    return dim**2 / (2 * dim + 12)


def distinct_widths(dim: int) -> float:
    """The ratio of deviations that keeps two groups about one centre apart. In few dimensions their rows mingle."""
    return math.exp(2.5 / math.sqrt(dim))


def _has_valley(field: Field, members: Members, whole: Pieces, pair: Int[Array, "2"]) -> Bool[Array, ""]:
    """Whether the two groups' rows thin out between them: along the line of centres, or outwards from the tighter."""
    pair = pair[jnp.argsort(whole.variance[pair])]
    index, weight = members.take(pair, min(ROWS, len(field.x)))
    both = whole[pair]
    y, line = field.x[index] - both.centre[:, None], both.centre[1] - both.centre[0]
    squares, along = squared_norm(y), dot(y, line)
    gap, second = squared_norm(line), jnp.arange(2)[:, None]
    # In many dimensions a row drags its own centre towards itself, which alone would open a valley; undo that.
    drag = squares / jnp.maximum(both.mass / (field.typical * field.copies) - 1, 1)[:, None] * (1 - 2 * second)
    place = divide(along + drag, gap) + second
    # Pieces in few dimensions settle on chance dips, which must then be deeper to count.
    # So must those between a group and one inside it, where a row's length goes with its place on the line.
    nested = (both.variance[1] > 3 * both.variance[0]) & (gap < _inside(both.dim) * both.variance[1])
    significant, depth = _dips(place.ravel(), weight.ravel(), jnp.where(nested, 16, 6 + 10 / both.dim) * field.copies)
    # A few rows can show nothing significant and still be apart. Two halves of a slab are 3.46 deviations apart.
    distinct, separation = _separation(place, weight)
    separation = jnp.where(distinct > 0.4, separation, 0)  # else the line is mostly the centres' own noise
    apart = (significant & (separation > 2.5)) | ((depth < 0.5) & (separation > 4.2) & ~nested)
    shells = both.variance[1] > distinct_widths(both.dim) ** 2 * both.variance[0]
    # A handful of light rows can lie close together by chance.
    shells &= (effective_count(weight[0]) >= 8 * field.copies) | (both.mass[0] >= HEAVY * field.share)
    return apart | (shells & _is_out_of_reach(root(squares + second * (2 * along + gap)), weight))


def _is_out_of_reach(distance: Float[Array, "2 rows"], weight: Float[Array, "2 rows"]) -> Bool[Array, ""]:
    """Whether nine tenths of the second group lie far beyond the first's distances from its own centre."""
    shares = divide(weight, weight.sum(1, keepdims=True))
    middle = dot(shares[0], distance[0])
    reach = middle + 6 * root(dot(shares[0], (distance[0] - middle) ** 2))
    return dot(shares[1], distance[1] <= reach) < 0.1


def _separation(place: Float[Array, "2 rows"], weight: Float[Array, "2 rows"]) -> tuple[Array, Array]:
    """How far the second group's average place is past the first's: plainly, and in pooled deviations."""
    middles = divide(jnp.sum(weight * place, axis=1), weight.sum(1))
    scatter = divide(jnp.sum(weight * (place - middles[:, None]) ** 2), weight.sum())
    return middles[1] - middles[0], (middles[1] - middles[0]) / root(scatter)


def _dips(place: Float[Array, " rows"], weight: Float[Array, " rows"], bar: Array) -> tuple[Array, Array]:
    """Whether the density between 0 and 1 dips by sqrt(`bar`) standard errors; and its low over the lower peak."""
    bins = jnp.clip(jnp.floor((place + 0.25) / 1.5 * BINS) + 1, 0, BINS + 1).astype(jnp.int32)
    below = jnp.cumsum(jax.ops.segment_sum(jnp.stack([weight, weight**2], axis=1), bins, BINS + 2).T, axis=1)
    widths = jnp.array([[3], [5], [7]])
    starts = jnp.minimum(jnp.arange(BINS), BINS - widths)
    mass, noise = below[:, starts + widths] - below[:, starts]
    peak = jnp.minimum(jax.lax.cummax(mass, axis=1), jax.lax.cummax(mass, axis=1, reverse=True))
    peak_noise = jnp.where(mass[:, None] == peak[..., None], noise[:, None], 0).max(-1)
    significant = ((peak - mass) ** 2 > bar * (peak_noise + noise)) & (mass < 0.75 * peak)
    return significant.any(), jnp.where(peak[-1] > 0, divide(mass[-1], peak[-1]), 1).min()
