"""From leaves to radii: how far the true mean can be from whichever candidate is nearest to it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.linalg import dot, rounding, squared_norm
from jaxld._core.sample import Frame
from jaxld.decode.walk import Forest
from jaxld.multifilter import Leaf

SLICES = 16


def radii_from(
    forest: Forest, means: Float[Array, "k dim"], sigmas: Float[Array, " k"], valid: Bool[Array, " k"], frame: Frame
) -> Float[Array, " k"]:
    """The radii in working units. `means` may have more coordinates than the leaves, which are zero in those."""
    radii = largest_bounds(means, sigmas, valid, forest)
    # A candidate that no leaf reaches is ruled out, and claims nothing. Nor does any if real rows may have gone unseen.
    return jnp.where((radii > 0) & frame.searchable, radii + rounding(means), jnp.inf)


def largest_bounds(
    means: Float[Array, "k dim"], sigmas: Float[Array, " k"], valid: Bool[Array, " k"], forest: Forest
) -> Float[Array, " k"]:
    """Each candidate's largest bound over the leaves that can reach its Voronoi cell; else zero.

    A leaf is shared out among the candidates of its sigma or more, so that a tight clump of junk never has to answer
    for wider rows. This holds for any list at all: polishing, merging and dropping cannot break the guarantee.
    """
    extra = (0, means.shape[1] - forest.leaves.mean.shape[1])

    def add(i: Array, radii: Array) -> Array:
        leaf: Leaf = jax.tree.map(lambda field: field[i], forest.leaves)
        offsets, axes = means - jnp.pad(leaf.mean, extra)[None], jnp.pad(leaf.axes, ((0, 0), extra))
        in_cylinder = jax.vmap(_bound, (None, None, None, 0, 0, 0))
        wide = valid & (sigmas >= leaf.sigma)
        bounds = in_cylinder(offsets, wide, leaf.radius, axes, leaf.spans, leaf.widths).min(0)
        in_ball = leaf.radius + jnp.sqrt(jnp.min(squared_norm(offsets), where=wide, initial=jnp.inf))
        bounds = jnp.where(jnp.isfinite(leaf.radius), jnp.fmin(bounds, in_ball), jnp.inf)
        return jnp.where(wide, jnp.maximum(radii, bounds), radii)

    return jax.lax.fori_loop(0, forest.count, add, jnp.where(sigmas >= forest.skipped_from, jnp.inf, 0))


def _bound(
    offsets: Float[Array, "k dim"], valid: Bool[Array, " k"], radius: Array, axis: Array, span: Array, width: Array
) -> Float[Array, " k"]:
    """The bounds for the part of a cylinder inside the ball about the origin, taken slice by slice."""
    low, high = jnp.clip(span, -radius, radius)
    edges = jnp.linspace(low, high, SLICES + 1)
    middle, half = (edges[1:] + edges[:-1]) / 2, (edges[1] - edges[0]) / 2
    disc = jnp.minimum(width, jnp.sqrt(jnp.maximum(radius**2 - jnp.maximum(jnp.abs(middle) - half, 0) ** 2, 0)))
    along = dot(offsets, axis)
    across = offsets - along[:, None] * axis

    # The best candidate for a slice is this far from its farthest point, and the nearest can only be nearer.
    farthest = (jnp.abs(along - middle[:, None]) + half) ** 2 + (jnp.sqrt(squared_norm(across)) + disc[:, None]) ** 2
    farthest = jnp.where(valid, farthest, jnp.inf)
    best = farthest.argmin(1)

    # Candidate c beats the best, b, at a point y if 2 y . (c - b) >= |c|^2 - |b|^2.
    lead = along - along[best, None]
    sideways = jnp.sqrt(squared_norm(across - across[best, None]))
    pull = lead * middle[:, None] + jnp.abs(lead) * half + sideways * disc[:, None]
    lengths = squared_norm(offsets)
    beaten = 2 * pull < (1 - 1e-5) * lengths - lengths[best, None]  # a tie that rounding could decide goes to both
    return jnp.where(beaten, 0, jnp.sqrt(farthest.min(1))[:, None]).max(0)
