"""From groups to components: set the background aside, and meet a required count."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._linalg import divide, root, squared_norm
from jaxld._stage import stage
from jaxld._stats import widest_spread
from jaxld.groups.em import Labels, Shape, assign, refit
from jaxld.groups.field import Field
from jaxld.groups.finish import outer_distances
from jaxld.groups.pieces import HEAVY, Pieces, fold_blocks, union
from jaxld.groups.valleys import MUCH_WIDER, Groups, distinct_widths


class Components(NamedTuple):
    """A row is junk unless a piece claims it within its threshold; if so, it goes to the likeliest sphere."""

    spheres: Pieces
    pieces: Pieces
    thresholds: Float[Array, " slots"]  # negative for the pieces that explain junk

    def without_junk(self, by_piece: Labels, by_sphere: Labels) -> Labels:
        """From the rows' labels under `Shape.generous` and `Shape.gaussian`."""
        real = by_piece.within(self.thresholds) < self.pieces.slots
        return Labels(jnp.where(real, by_sphere.slot, self.spheres.slots), by_sphere.distance)


@stage("count")
def choose_components(
    field: Field,
    pieces: Pieces,
    labels: Labels,
    groups: Groups,
    widest: ArrayLike,
    count: int | None,
    key: PRNGKeyArray,
) -> Components:
    """One sphere for each group that is heavy and not background, or `count` spheres over those groups' rows.

    Junk is settled first, by the pieces, which follow a class's shape as one sphere cannot.
    """
    whole, thresholds = groups.whole, outer_distances(pieces, labels, field.weight)[0]
    label, shape = labels.within(thresholds), Shape.gaussian(pieces.dim)
    # A group that shares in many rows but wins few is only the overlap of others.
    group = jnp.append(groups.owner, pieces.slots)[label]
    won = jax.ops.segment_sum(field.weight, group, pieces.slots)
    heavy, overlap = field.true_mass(whole, group) >= HEAVY * field.share, won < 0.6 * whole.mass
    component = heavy & ~overlap & ~_is_background(whole.only(heavy & ~overlap)) & (whole.variance <= widest**2)
    real = (component | (heavy & overlap))[groups.owner]
    weight = jnp.where(jnp.append(real, False)[label], field.weight, 0)

    def converge(spheres: Pieces, steps: ArrayLike) -> Pieces:
        return jax.lax.fori_loop(0, steps, lambda _, spheres: refit(spheres, field.x, weight, shape), spheres)

    spheres = whole.only(component).packed()
    if count is not None:
        # If the valleys do not give the count, the pieces show best where classes part.
        finer = jax.tree.map(lambda *pair: jnp.where(spheres.end != count, *pair), pieces.only(real).packed(), spheres)
        spheres = _merge_down_to(finer, count)

        def split_one(_: Array, spheres: Pieces) -> Pieces:
            return converge(_split_longest(spheres, field.x, weight, key), 6).packed()

        spheres = jax.lax.fori_loop(spheres.end, jnp.where(spheres.end > 0, count, 0), split_one, spheres)
    steps = jnp.clip(1.5e8 / (len(field.x) * (16.0 + spheres.dim) * jnp.maximum(spheres.end, 32)), 2, 12).astype(int)
    return Components(converge(spheres, steps), pieces, jnp.where(real, thresholds, -1))


def _is_background(groups: Pieces) -> Bool[Array, " slots"]:
    """Which groups cover a much tighter one or several that are tighter, or are a patch that barely stands out.

    A group covers what is within three of its own standard deviations.
    """
    centres, plain = groups.anchored(groups.centre), max(2, distinct_widths(groups.dim))

    def update(background: Array, slots: Array, block: Pieces) -> Array:
        gaps, spread = root(block.distances(centres)), jnp.sqrt(block.variance)[:, None]
        covers, touches = gaps <= 3 * spread, gaps <= 3 * (spread + jnp.sqrt(groups.variance))
        denser = groups.height > block.height[:, None] + jnp.log(5)
        ratio = jnp.where(covers & denser, spread / jnp.sqrt(groups.variance), 0)
        # What each covered group's ratio has beyond `plain` is multiplied up, in full if that group is as heavy.
        together = jnp.maximum(ratio / plain, 1) ** jnp.minimum(divide(groups.mass, block.mass[:, None]), 1)
        backdrop = (block.mass > 0) & ((ratio.max(1) > MUCH_WIDER) | (together.prod(1) > MUCH_WIDER / 2))
        patches = backdrop[:, None] & touches & ~denser
        return background.at[slots].max(backdrop) | patches.any(0)

    return fold_blocks(update, jnp.zeros(groups.slots, bool), groups)


def _merge_down_to(components: Pieces, count: int) -> Pieces:
    """Ward's rule: merge the pair whose union adds the least scatter."""

    def merge_one(components: Pieces) -> Pieces:
        def cheapest(i: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
            one, later = components[i], (jnp.arange(components.slots) > i) & (components.mass > 0)
            cost = squared_norm(components.centre - one.centre) * divide(
                one.mass * components.mass, one.mass + components.mass
            )
            cost = jnp.where(later, cost, jnp.inf)
            return jax.tree.map(
                lambda a, b: jnp.where(cost.min() < best[0], a, b), (cost.min(), i, cost.argmin()), best
            )

        _, a, b = jax.lax.fori_loop(0, components.end, cheapest, (jnp.inf, 0, 1))
        return components.put(a, union(components[a], components[b])).only(jnp.arange(components.slots) != b).packed()

    return jax.lax.while_loop(lambda components: components.end > count, merge_one, components)


def _split_longest(spheres: Pieces, x: Array, weight: Array, key: PRNGKeyArray) -> Pieces:
    """Halve, along its longest axis, the sphere whose rows have the most scatter beyond a round shape."""
    label = assign(spheres, x, Shape.gaussian(spheres.dim)).slot
    spread, _, axis = widest_spread(x, weight, label, spheres.slots, spheres.dim, key)
    slot = jnp.argmax(spheres.mass * (spread**2 - 0.9 * spheres.variance))
    one, offset = spheres[slot], 0.8 * spread[slot] * axis[slot]
    variance = jnp.maximum(one.variance - squared_norm(offset) / one.dim, one.variance / 4)
    for place, sign in ((slot, 1), (spheres.end, -1)):
        spheres = spheres.put(place, Pieces(one.centre + sign * offset, variance, one.mass / 2))
    return spheres
