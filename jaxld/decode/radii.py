"""From regions that hold the true mean to radii: how far it can be from whichever candidate is nearest to it.

The tree's leaves are such regions, and so are the Voronoi certificate's balls. Each gives a radius, and the smaller is
taken. This holds for any list at all, so refining, merging and dropping candidates cannot break the guarantee.

A candidate's radius is worked out at its own guess of sigma. Only candidates of that sigma or more compete with it, so
that a tight clump of junk never has to answer for wider rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.linalg import dot, rounding_error, safe_sqrt, squared_norm
from jaxld._core.stage import bucket, stage
from jaxld.decode.voronoi import Balls, voronoi_balls
from jaxld.decode.worklist import Forest, Problem
from jaxld.multifilter import Leaf

SLICES = 16
LEAVES_TOGETHER = 8
MOST_CELLS = 256  # the Voronoi certificate passes over the rows once for each
DENSITY_BATCH = 160, 8192  # its density test uses so many inliers, within so many rows


class Listed(NamedTuple):
    """`means` may have more coordinates than the rows, which are zero in those."""

    means: Float[Array, "k dim"]
    sigmas: Float[Array, " k"]
    valid: Bool[Array, " k"]
    is_group: Bool[Array, " k"]  # whether it has rows of its own, and so deserves a Voronoi cell


def radii_of(listed: Listed, problem: Problem, forest: Forest, alpha: float, groups: int) -> Float[Array, " k"]:
    """In working units, and infinite for a candidate that the tree rules out. Up to so many `groups` come first."""
    batch_size = min(bucket(DENSITY_BATCH[0] / alpha, 4), DENSITY_BATCH[1])
    return _radii(listed, problem, forest, min(groups, MOST_CELLS), batch_size)


class _Progress(NamedTuple):
    radii: Float[Array, " k"]
    waiting: Bool[Array, " k"]


@stage("cells", "batch_size")
def _radii(listed: Listed, problem: Problem, forest: Forest, cells: int, batch_size: int) -> Float[Array, " k"]:
    means, sigmas, valid, is_group = listed

    def shrink_at_least_guess(state: _Progress) -> _Progress:
        sigma = jnp.min(sigmas, where=state.waiting, initial=jnp.inf)
        balls = voronoi_balls(problem, means[:cells, : problem.x.shape[1]], is_group[:cells], sigma, batch_size)
        bounds, at_guess = bounds_from_balls(balls, means, valid & (sigmas >= sigma)), ~(sigmas > sigma)
        # Only the tree rules a candidate out, since only its margins allow for a class that is not quite Gaussian.
        shrinks = state.waiting & at_guess & (bounds > 0)
        return _Progress(jnp.where(shrinks, jnp.minimum(state.radii, bounds), state.radii), state.waiting & ~at_guess)

    radii = bounds_from_leaves(forest, means, sigmas, valid)
    if not problem.tails.heavy:
        start = _Progress(radii, waiting=is_group & (radii > 0))
        radii = jax.lax.while_loop(lambda state: state.waiting.any(), shrink_at_least_guess, start).radii
    return jnp.where(radii > 0, radii + rounding_error(means), jnp.inf)


def bounds_from_balls(balls: Balls, means: Float[Array, "k dim"], valid: Bool[Array, " k"]) -> Float[Array, " k"]:
    """Each candidate's largest bound over the balls in which it could be the nearest; else zero."""
    centres = jnp.pad(balls.centres, ((0, 0), (0, means.shape[1] - balls.centres.shape[1])))
    gaps = jnp.where(valid, safe_sqrt(squared_norm(centres[:, None] - means)), jnp.inf)
    radii = balls.radii[:, None] + rounding_error(centres)[:, None]
    bounds = gaps.min(1, keepdims=True) + radii
    return jnp.where((1 - 1e-5) * gaps - radii > bounds, 0, bounds).max(0)


def bounds_from_leaves(
    forest: Forest, means: Float[Array, "k dim"], sigmas: Float[Array, " k"], valid: Bool[Array, " k"]
) -> Float[Array, " k"]:
    """Each candidate's largest bound over the leaves of its sigma in which it could be the nearest; else zero."""
    extra = (0, means.shape[1] - forest.leaves.mean.shape[1])

    def from_leaf(leaf: Leaf) -> Float[Array, " k"]:
        offsets, axes = means - jnp.pad(leaf.mean, extra), jnp.pad(leaf.axes, ((0, 0), extra))
        competes = valid & (sigmas >= leaf.sigma)
        in_cylinder = jax.vmap(_bound, (None, None, None, 0, 0, 0))
        bounds = in_cylinder(offsets, competes, leaf.radius, axes, leaf.spans, leaf.widths).min(0)
        in_ball = leaf.radius + jnp.sqrt(jnp.min(squared_norm(offsets), where=competes, initial=jnp.inf))
        bounds = jnp.where(jnp.isfinite(leaf.radius), jnp.fmin(bounds, in_ball), jnp.inf)
        return jnp.where(valid & (sigmas == leaf.sigma), bounds, 0)

    def add_batch(number: Array, radii: Array) -> Array:
        index = jnp.minimum(number * LEAVES_TOGETHER + jnp.arange(LEAVES_TOGETHER), forest.count - 1)
        return jnp.maximum(radii, jax.vmap(from_leaf)(jax.tree.map(lambda field: field[index], forest.leaves)).max(0))

    return jax.lax.fori_loop(0, -(-forest.count // LEAVES_TOGETHER), add_batch, jnp.zeros_like(sigmas))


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
