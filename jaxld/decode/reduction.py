"""ListReduction (Proposition B.1): a short list from the search's estimates and the leaves' own means."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import root, squared_norm
from jaxld._core.result import heaviest_first
from jaxld.multifilter import Leaf

DUPLICATE = 0.25  # sigmas; the paper's 2 (beta + t) would join groups that are plainly apart
NEGLIGIBLE = 0.25  # of a leaf's radius


class Entries(eqx.Module):
    """Would-be candidates, in working units. The fields are those of `Candidates`."""

    means: Float[Array, "k dim"]
    sigmas: Float[Array, " k"]
    support: Float[Array, " k"]
    valid: Bool[Array, " k"]
    spreads: Float[Array, " k"]
    thresholds: Float[Array, " k"]
    shape: Int[Array, " k"]  # an index of the search's shapes; -1 for a sphere
    steered: Bool[Array, " k"]  # whether it is the trusted rows' group, which comes first whatever its support

    def only(self, valid: Bool[Array, " k"]) -> "Entries":
        return eqx.tree_at(lambda entries: entries.valid, self, valid)

    def followed_by(self, other: "Entries") -> "Entries":
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)

    def heaviest(self, length: int) -> "Entries":
        """By falling support, cut or padded to `length`."""
        order, valid = heaviest_first(self.support + 2 * self.steered, self.valid, length)
        return jax.tree.map(lambda field: field[order], self).only(valid)


def without_duplicates(entries: Entries, limit: ArrayLike) -> Entries:
    """The first `limit` entries, less each sphere that all but coincides with a component.

    The components themselves all stay. Each has its own rows, even where one wide column makes their means seem close.
    """
    means, is_group = jax.lax.stop_gradient(entries.means), entries.shape >= 0

    def drop_beside(i: Array, valid: Array) -> Array:
        near = squared_norm(means - means[i]) <= (DUPLICATE * entries.sigmas) ** 2
        return valid & ~(is_group[i] & ~is_group & near & (entries.sigmas == entries.sigmas[i]))

    valid = jax.lax.fori_loop(0, entries.valid.sum(), drop_beside, entries.valid)
    return entries.only(valid & (jnp.cumsum(valid) <= limit))


def leaves_to_keep(
    means: Float[Array, "k dim"],
    sigmas: Float[Array, " k"],
    valid: Bool[Array, " k"],
    leaves: Leaf,
    real: Bool[Array, " leaves"],
    unexplained: Bool[Array, " leaves"],
    limit: ArrayLike,
) -> Bool[Array, " leaves"]:
    """The `real` leaves whose own means should join the list `means`, farthest from it first.

    A leaf's distance from the list adds to the radii. A near-duplicate is left out, and so is a leaf whose rows the
    list explains if its distance is small beside its radius. Past `limit` entries, only a leaf whose ball holds no
    candidate is let in. Only candidates of a leaf's sigma or more can stand in for it.
    """
    slack = jnp.where(unexplained, 0, jnp.maximum(NEGLIGIBLE * leaves.radius, leaves.sigma))
    close = jnp.maximum(DUPLICATE * leaves.sigma, slack)

    def approach(gaps: Array, mean: Array, sigma: Array) -> Array:
        return jnp.minimum(gaps, jnp.where(sigma >= leaves.sigma, root(squared_norm(leaves.mean - mean)), jnp.inf))

    def need(gaps: Array, kept: Array) -> Array:
        room = valid.sum() + kept.sum() < limit
        wanted = real & ~kept & ((gaps > jnp.where(room, close, leaves.radius)) | jnp.isinf(gaps))
        return jnp.where(wanted, jnp.minimum(gaps, 1e15) / leaves.sigma, 0)

    def keep_farthest(state: tuple[Array, Array]) -> tuple[Array, Array]:
        farthest = jnp.argmax(need(*state))
        return approach(state[0], leaves.mean[farthest], leaves.sigma[farthest]), state[1].at[farthest].set(True)

    order, far = jnp.argsort(~valid), jnp.full(len(real), jnp.inf)
    gaps = jax.lax.fori_loop(0, valid.sum(), lambda i, gaps: approach(gaps, means[order[i]], sigmas[order[i]]), far)
    return jax.lax.while_loop(lambda state: need(*state).any(), keep_farthest, (gaps, jnp.zeros_like(real)))[1]
