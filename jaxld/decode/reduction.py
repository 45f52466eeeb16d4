"""ListReduction (Proposition B.1): a hypothesis joins the list only if it is far from those that are in it already."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import safe_sqrt, squared_norm
from jaxld._core.result import heaviest_first
from jaxld.decode.worklist import Forest

DUPLICATE = 0.25  # sigmas; the paper's 2 (beta + t) would join groups that are plainly apart
NEGLIGIBLE = 0.25  # of a leaf's radius
WIDER = 3  # times a leaf's sigma; an entry that is wider still would have a far larger radius
SPHERE = -1  # the shape of an entry that is round


class Entries(eqx.Module):
    """Would-be candidates, in working units. The fields are those of `Candidates`."""

    means: Float[Array, "k dim"]
    sigmas: Float[Array, " k"]
    support: Float[Array, " k"]
    valid: Bool[Array, " k"]
    spreads: Float[Array, " k"]
    thresholds: Float[Array, " k"]
    shape: Int[Array, " k"]  # an index of the search's shapes, or SPHERE
    trusted: Bool[Array, " k"]  # whether it is the trusted rows' group, which comes first whatever its support
    nearest: Bool[Array, " k"]  # whether it is that group's nearest rows, and not a class

    @classmethod
    def of(
        cls,
        means: Array,
        sigmas: Array,
        support: Array,
        valid: Array,
        spreads: Array,
        thresholds: Array,
        shape: ArrayLike,
    ) -> "Entries":
        shape = jnp.broadcast_to(shape, valid.shape)
        no = jnp.zeros_like(valid)
        return cls(means, sigmas, support, valid, spreads, thresholds, shape, trusted=no, nearest=no)

    def only(self, valid: Bool[Array, " k"]) -> "Entries":
        return eqx.tree_at(lambda entries: entries.valid, self, valid)

    def followed_by(self, other: "Entries") -> "Entries":
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)

    def heaviest(self, length: int) -> "Entries":
        """By falling support, cut or padded to `length`."""
        order, valid = heaviest_first(self.support + 2 * self.trusted, self.valid, length)
        return jax.tree.map(lambda field: field[order], self).only(valid)


class _Reduction(NamedTuple):
    gaps: Float[Array, " leaves"]  # to the nearest entry that can stand in for each
    kept: Bool[Array, " leaves"]


def leaves_to_keep(
    means: Float[Array, "k dim"],
    sigmas: Float[Array, " k"],
    valid: Bool[Array, " k"],
    forest: Forest,
    explained: Bool[Array, " leaves"],
    limit: ArrayLike,
) -> Bool[Array, " leaves"]:
    """The leaves whose own means should join the list `means`, the widest and farthest first.

    A leaf matters if the list has not `explained` its rows, or if it bears on the radii of entries with its sigma. It
    is then left out only if an entry of about its sigma is near. Past `limit` entries, a leaf is let in only if its
    ball holds no such entry.
    """
    leaves = forest.leaves
    matters = forest.real & (~explained | jnp.any(valid[:, None] & (sigmas[:, None] == leaves.sigma), axis=0))
    near = jnp.where(explained, jnp.maximum(NEGLIGIBLE * leaves.radius, leaves.sigma), DUPLICATE * leaves.sigma)

    def gaps_to(mean: Array, sigma: Array, exists: ArrayLike = True) -> Float[Array, " leaves"]:
        stands_in = exists & (leaves.sigma <= sigma) & (sigma <= WIDER * leaves.sigma)
        return jnp.where(stands_in, safe_sqrt(squared_norm(leaves.mean - mean)), jnp.inf)

    def wanted(state: _Reduction) -> Bool[Array, " leaves"]:
        tolerance = jnp.where(valid.sum() + state.kept.sum() < limit, near, leaves.radius)
        return matters & ~state.kept & ((state.gaps > tolerance) | jnp.isinf(state.gaps))

    def keep_next(state: _Reduction) -> _Reduction:
        widest = wanted(state) & (leaves.sigma == jnp.max(leaves.sigma, where=wanted(state), initial=0))
        chosen = jnp.argmax(jnp.where(widest, state.gaps, -1))
        gaps = jnp.minimum(state.gaps, gaps_to(leaves.mean[chosen], leaves.sigma[chosen]))
        return _Reduction(gaps, state.kept.at[chosen].set(True))

    start = _Reduction(jax.vmap(gaps_to)(means, sigmas, valid).min(0), jnp.zeros_like(matters))
    return jax.lax.while_loop(lambda state: wanted(state).any(), keep_next, start).kept
