"""Polishing: turn pieces into estimates, and into guesses of sigma. The tree's radii do not depend on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._blocks import map_rows
from jaxld._linalg import divide, root, squared_norm
from jaxld._rows import Rows
from jaxld._sample import Sample
from jaxld._stage import stage
from jaxld._stats import widest_spread
from jaxld.decode.drivers import Forest
from jaxld.decode.reduction import Entries
from jaxld.groups.em import Labels, Shape, assign
from jaxld.groups.field import Field
from jaxld.groups.finish import finish, outer_distances, pool
from jaxld.groups.members import Members
from jaxld.groups.pieces import HEAVY, Pieces, worth_of_split
from jaxld.groups.valleys import Groups
from jaxld.scales import guess_sigmas, neighbourhood_spreads


class Found(NamedTuple):
    """What the search found."""

    pieces: Pieces
    groups: Groups
    spreads: Float[Array, " groups+pieces"]  # from `measure`
    labels: Labels  # of the sample, by `Shape.generous`


@stage()
def measure(
    sample: Sample, field: Field, pieces: Pieces, members: Members, groups: Groups, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """The widest spread of each group, then each piece, if it is worth proposing, else infinity; and sigma guesses."""
    keys, dim, (index, weight) = jax.random.split(key), sample.frame.dim, field.wide_batch
    x, label, whole = field.x[index], members.label[index], groups.whole[groups.owner]
    group = jnp.append(groups.owner, pieces.slots)[members.label]
    labels = jnp.stack([group[index], label])
    seen = jax.lax.map(lambda label: widest_spread(x, weight, label, pieces.slots, dim, keys[0]), labels)
    spreads = seen.likely.ravel()
    if sample.sigma is not None:  # few rows in many columns cannot show that a group is tight, only that it is not
        spreads = jnp.where(seen.least.ravel() <= sample.sigma, jnp.minimum(spreads, sample.sigma), spreads)

    # A piece is proposed beside its group only if it stands out from the rest, as no part of one Gaussian does.
    part = divide(pieces.mass, whole.mass)
    gap = divide(squared_norm(pieces.centre - whole.centre), (1 - part) ** 2)
    rest = divide(whole.variance - part * pieces.variance, 1 - part) - part * gap / pieces.dim
    gain, naming = worth_of_split(part, (pieces.variance, rest), gap, pieces.dim)
    stands_out = (part < 0.99) & (gain > naming)
    own = jnp.where(stands_out, field.true_mass(pieces, members.label), 0)
    mass = jnp.concatenate([field.true_mass(groups.whole, group), own])
    floor = root(jnp.concatenate([groups.whole.variance, pieces.variance]) * pieces.dim / dim)
    spreads = jnp.where(mass >= HEAVY * field.share, jnp.maximum(spreads, floor), jnp.inf)

    if sample.sigma is not None:
        return spreads, sample.sigma[None]
    unexplained = (label == pieces.slots) | (mass[group[index]] < 0.9 * field.share)
    suspected = neighbourhood_spreads(x, weight, unexplained, field.share, dim, keys[1])
    return spreads, guess_sigmas(spreads, jnp.maximum(suspected, 1e-12))


@jax.jit
def seed_from_leaves(pieces: Pieces, forest: Forest, share: ArrayLike) -> Pieces:
    """With a new piece on each leaf, in case the tree isolated a group that the search missed."""
    leaves = forest.leaves
    mass = jnp.where(forest.real, share, 0)
    return pieces.extended(Pieces.of(mass, leaves.mean, leaves.variance))


def propose(
    rows: Rows, sample: Sample, found: Found, guesses: Array, share: ArrayLike
) -> tuple[Entries, Float[Array, " rows"]]:
    """An average over all the caller's rows for each group and piece, and the weight in the sample that none explains.

    This holds ListReduction's support test: an entry is valid only if it is heavy enough, and tight enough.
    """
    pieces, groups, spread, labels = found
    thresholds = outer_distances(pieces, labels, sample.weight)[0]
    label, shape = labels.within(thresholds), Shape.generous(pieces.dim)
    single = finish(rows, sample, pieces, label, lambda x: assign(pieces, x, shape).within(thresholds))
    both = jax.tree.map(lambda *halves: jnp.concatenate(halves), pool(single, groups.owner), single)
    group = jnp.append(groups.owner, pieces.slots)[label]
    distance = map_rows(lambda x, group: root(squared_norm(x - groups.whole.centre[group])), sample.x, group)
    reach = outer_distances(groups.whole, Labels(group, distance), sample.weight)[1]
    tight = jnp.isfinite(spread) if sample.sigma is None else spread <= 1.3 * sample.sigma
    # The guesses were made from an earlier measurement of the same spreads, so allow for its noise.
    rung = jnp.minimum(jnp.sum(1.15 * guesses < spread[:, None], axis=1), jnp.isfinite(guesses).sum() - 1)
    # Above the tightest scale, chance unions of junk abound, so there a group must show nearly its full weight.
    valid = tight & (both.mass >= jnp.where(rung > 0, 0.9, HEAVY) * share)
    entries = Entries(both.centre, guesses[rung], both.mass, valid, root(both.variance), jnp.append(reach, thresholds))
    explains = jnp.append(valid[groups.owner] | valid[pieces.slots :], False)
    return entries, jnp.where(explains[label], 0, sample.weight)
