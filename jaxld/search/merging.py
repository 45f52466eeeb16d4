"""Step 5: join pieces into classes. Two pieces are one class if their union is log-concave.

Pairs are tested in order of overlap, and again whenever either has grown. The union is seen along the pair's Fisher
direction, or along the log distance from its centre if that parts the two better, as when one lies inside the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import dot, factorise, max_and_argmax, safe_divide, squared_norm
from jaxld._core.log_concavity import BINS, log_concavity_z
from jaxld.search.pieces import Groups
from jaxld.search.space import Projection, Space
from jaxld.search.table import Table

# As multiples of the least weight of a component:
HEAVY = 0.7  # a group is reported from here, to allow for sampling
TESTED = 0.95  # a lighter piece is taken for a part of any class that it touches

Z_SCORE = 2.3  # from which a union is two classes
REFUSALS = 3  # a group that so many nearer ones have refused is tested no further, unless the other asks for it
FAR = 3  # times the typical distance from its piece's mean; Huber's weights fall from here
BINS_BETWEEN = 20  # of the histogram, between the two pieces' centres
SLACK = 1.25  # times a given sigma: a measured class spreads a little more than its nominal bound


class Limits(NamedTuple):
    """What the caller asks of the classes."""

    fewest: Int[ArrayLike, ""]  # heavy ones
    sigma: Float[ArrayLike, ""]  # a bound on their standard deviation in any direction


class _Linkage(NamedTuple):
    groups: Groups
    refused: Bool[Array, "k k"]  # pairs that failed the test, and have not grown since
    going: Bool[Array, ""]


def merge(
    table: Table, projection: Projection, space: Space, pieces: Groups, label: Int[Array, " rows"], limits: Limits
) -> Groups:
    """`label` is each row's piece, and past the last for junk."""
    slot = jnp.arange(len(pieces.owner))

    def consider_best_pair(state: _Linkage) -> _Linkage:
        groups, heavy = state.groups, state.groups.mass >= HEAVY
        settled = state.refused.sum(1) > REFUSALS  # the diagonal counts one
        needed = heavy & (heavy.sum() <= limits.fewest)
        barred = state.refused | (settled[:, None] & settled) | (needed[:, None] & needed)
        best, partner = max_and_argmax(jnp.where(barred, 0, groups.affinity(table.least_rows)))
        first = jnp.argmax(best)
        pair = jnp.stack([first, partner[first]])

        members = table.evidence * (jnp.append(groups.owner, -1)[label] == pair[:, None])
        two_classes = _z_score(projection, space, members) > Z_SCORE
        too_wide = _spread_between(table, members) > SLACK * limits.sigma
        joins = (best[first] > 0) & ~((groups.mass[pair].min() >= TESTED) & (two_classes | too_wide))

        in_pair = (slot == pair[0]) | (slot == pair[1])
        untested = state.refused & ~in_pair[:, None] & ~in_pair
        refused = jnp.where(joins, untested, state.refused | (in_pair[:, None] & in_pair))
        return _Linkage(groups.joined(jnp.where(joins & in_pair, first, slot)), refused, best[first] > 0)

    start = _Linkage(pieces, jnp.zeros((len(slot),) * 2, bool), jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.going, consider_best_pair, start).groups


def _z_score(projection: Projection, space: Space, members: Float[Array, "2 rows"]) -> Float[Array, ""]:
    """The union's, in the test of log-concavity. Far rows count fully in the histogram, but less in the moments."""
    all_evidence, in_second = members.sum(0), members[1] > 0
    influence = _huber_weights(space.z, members)
    members = members * influence
    counts, evidence = members.sum(1), members.sum(0)

    # In the metric of the pair's pooled covariance: the squared gap, and each offset's square and product with the gap.
    gap, offsets = _gap_and_offsets(space.z, members)
    scatter = dot(offsets.T * evidence, offsets)
    ridge = (jnp.trace(scatter) / counts.sum() + 1e-24) * jnp.eye(len(gap))
    pooled_rows = counts.sum() + projection.rank
    precision = factorise(jnp.linalg.inv, (scatter + ridge) / pooled_rows)
    fisher = dot(precision, gap)
    separation, along = dot(gap, fisher), dot(offsets, fisher)
    squares = jnp.sum(dot(offsets, precision) * offsets, axis=1)
    leverage = influence * squares / pooled_rows
    if projection.across.points.shape[1]:
        gap, offsets = _gap_and_offsets(projection.across.points, members)
        weight = safe_divide(space.across_dim * counts.sum(), dot(evidence, squared_norm(offsets)))
        separation += weight * squared_norm(gap)
        along += weight * dot(offsets, gap)
        squares += weight * squared_norm(offsets)

    # Each row is left out of its mean and of the covariance. Its pull on them would make a dip between any two pieces.
    pull = influence * squares * jnp.where(in_second, -1 / (counts[1] - 1), 1 / (counts[0] - 1))
    along_fisher = in_second + (along + pull) / (jnp.maximum(1 - leverage, 0.2) * separation)

    to_own_mean = in_second - counts[1] / counts.sum()  # from the union's, in gaps
    log_square = jnp.log(jnp.maximum(squares + 2 * to_own_mean * along + to_own_mean**2 * separation, 1e-12))
    levels = dot(members, log_square) / counts
    variance = dot(evidence, (log_square - jnp.where(in_second, levels[1], levels[0])) ** 2) / counts.sum()
    outwards = (log_square - levels[0]) / (levels[1] - levels[0])

    position = jnp.where((levels[1] - levels[0]) ** 2 > separation * variance, outwards, along_fisher)  # means at 0, 1
    bins = jnp.floor((position - 0.5) * BINS_BETWEEN + BINS / 2)
    return log_concavity_z(dot(all_evidence, (bins[:, None] == jnp.arange(BINS)).astype(float)))


def _huber_weights(points: Float[Array, "rows dim"], members: Float[Array, "2 rows"]) -> Float[Array, " rows"]:
    """Less than 1 for rows that are far out. Junk that has joined a piece would otherwise set the Fisher direction."""
    squares = squared_norm(_gap_and_offsets(points, members)[1]) + 1e-24
    typical = jnp.exp(dot(members.sum(0), jnp.log(squares)) / members.sum())
    return jnp.minimum(FAR**2 * typical / squares, 1)


def _spread_between(table: Table, members: Float[Array, "2 rows"]) -> Float[Array, ""]:
    """The union's standard deviation along the line between the means, less what choosing that line adds by chance."""
    counts, (gap, offsets) = members.sum(1), _gap_and_offsets(table.y, members)
    direction = gap * jax.lax.rsqrt(squared_norm(gap))
    within = dot(members.sum(0), dot(offsets, direction) ** 2) / counts.sum()
    between = squared_norm(gap) * counts.prod() / counts.sum() ** 2
    return jnp.sqrt(within + between) / (1 + jnp.sqrt(table.dim / counts.sum()))


def _gap_and_offsets(
    points: Float[Array, "rows dim"], members: Float[Array, "2 rows"]
) -> tuple[Float[Array, " dim"], Float[Array, "rows dim"]]:
    """From the first mean to the second, and from each member's own mean to it."""
    means = safe_divide(dot(members, points), members.sum(1, keepdims=True))
    offsets = points - jnp.where(members[1, :, None] > 0, means[1], means[0])
    return means[1] - means[0], jnp.where(members.any(0)[:, None], offsets, 0)
