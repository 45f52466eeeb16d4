"""From groups to components: set the background aside, and meet a required count."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxld._linalg import divide, squared_norm
from jaxld._stats import widest_spread
from jaxld.groups.pieces import HEAVY, Pieces, assign, fold_blocks, gate, union
from jaxld.groups.search import Field, converge
from jaxld.groups.valleys import MUCH_WIDER, Groups


@jax.jit(static_argnames="count")
def choose_components(
    field: Field, pieces: Pieces, groups: Groups, widest: ArrayLike, count: int | None, key: PRNGKeyArray
) -> tuple[Pieces, Bool[Array, " slots"]]:
    """Refitted pieces, and which are components. The others go on explaining junk, to keep it out of the components."""
    whole = groups.whole
    heavy = whole.mass >= HEAVY * field.share
    component = heavy & ~_is_background(whole.only(heavy)) & (whole.variance <= widest**2)
    junk = pieces.only(~component[groups.owner])
    components = whole.only(component).packed()
    if count is not None:
        components = _split_up_to(field, _merge_down_to(components, count), junk, count, key)
    steps = jnp.clip(2e7 / (len(field.x) * jnp.maximum(components.end, 32)), 2, 12).astype(int)
    refitted = converge(field, components.extended(junk), steps)
    return refitted, (jnp.arange(pieces.slots) < components.end) & (refitted.mass > 0)


def _is_background(groups: Pieces) -> Bool[Array, " slots"]:
    """Whether each group has a much tighter one within three of its own standard deviations."""

    def update(background: Array, slots: Array, block: Pieces) -> Array:
        covers = block.distances(groups.centre) <= 9 * block.variance[:, None]
        wider = block.variance[:, None] > MUCH_WIDER**2 * groups.variance
        return background.at[slots].set(jnp.any(covers & wider & (groups.mass > 0), axis=1))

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


def _split_up_to(field: Field, components: Pieces, junk: Pieces, count: int, key: PRNGKeyArray) -> Pieces:
    """Halve, along its longest axis, the component with the most scatter beyond a sphere's; refit; and again."""

    def split_one(end: Array, components: Pieces) -> Pieces:
        label = assign(components.extended(junk), field.x, gate(components.dim))
        spread, axis = widest_spread(field.x, field.weight, label, components.slots, components.dim, key)
        slot = jnp.argmax(components.mass * (spread**2 - 0.9 * components.variance))
        one, offset = components[slot], 0.8 * spread[slot] * axis[slot]
        variance = jnp.maximum(one.variance - squared_norm(offset) / one.dim, one.variance / 4)
        for place, sign in ((slot, 1), (end, -1)):
            components = components.put(place, Pieces(one.centre + sign * offset, variance, one.mass / 2))
        return converge(field, components.extended(junk), 6).only(jnp.arange(components.slots) <= end)

    return jax.lax.fori_loop(components.end, jnp.where(components.end > 0, count, 0), split_one, components).packed()
