"""NaiveClustering (Lemma 3.5): disjoint roots of bounded width, one of which holds the inliers' core."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import squared_norm
from jaxld._core.sample import draw
from jaxld._core.stage import stage
from jaxld.multifilter import Node, Tails

_PROBES = 256  # drawn at a time
_TOGETHER = 4  # probes weighed under one vmap


class Roots(eqx.Module):
    """Root i holds the rows with `islands[guess[i]] == island[i]`. Only the first `count` exist."""

    islands: Int[Array, "guesses rows"]
    sigmas: Float[Array, " guesses"]
    guess: Int[Array, " capacity"]
    island: Int[Array, " capacity"]
    count: Int[Array, ""]

    def node(self, i: Array | int, tails: Tails, dim: int) -> Node:
        return Node.root(self.islands[self.guess[i]] == self.island[i], self.sigmas[self.guess[i]], tails, dim)


class _Claims(NamedTuple):
    islands: Int[Array, "guesses rows"]
    covered: Bool[Array, "guesses rows"]  # within reach of a centre
    centres: Int[Array, " guesses"]


@stage("capacity", "batch_size")
def naive_clustering(
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    sigmas: Float[Array, " guesses"],
    tails: Tails,
    key: PRNGKeyArray,
    *,
    capacity: int,
    batch_size: int,
) -> Roots:
    """The roots for every finite guess of sigma, from random probes in place of all pairs of rows.

    Some probe is an inlier, and so has the core within `reach`. A probe with that much weight near it, and no earlier
    centre within `reach`, becomes a centre and claims the ball of twice that radius. Balls that share a row are joined.
    """
    index, batch_weight, step = draw(weight, batch_size, key, Draw.DENSITY)
    batch, reaches = x[index], tails.reach * sigmas
    core = tails.core * tails.mass
    enough = core - jnp.sqrt(2 * (tails.surprise + jnp.log(2)) * core * step)
    probes = jnp.ceil((tails.surprise + jnp.log(2)) / jnp.maximum(core, tails.mass / 16)).astype(int)

    def claim(islands: Array, name: Array, ball: Array) -> Array:
        touched = jnp.zeros(capacity + 1, bool).at[islands].max(ball).at[capacity].set(False)
        return jnp.where(ball | touched[islands], name, islands)

    def is_dense(probe: Array) -> Bool[Array, " guesses"]:
        return jnp.where(squared_norm(batch - x[probe]) <= reaches[:, None] ** 2, batch_weight, 0).sum(1) >= enough

    def with_centre(probe: Array, new: Bool[Array, " guesses"], claims: _Claims) -> _Claims:
        distance = jnp.where(new[:, None] & (weight > 0), jnp.sqrt(squared_norm(x - x[probe])), jnp.nan)
        # Out of names, further balls share the last one: a wider root, but still a sound one.
        names = jnp.minimum(claims.centres, capacity - 1)
        islands = jax.vmap(claim)(claims.islands, names, distance <= 2 * reaches[:, None])
        return _Claims(islands, claims.covered | (distance <= reaches[:, None]), claims.centres + new)

    def in_batches(b: Array, claims: _Claims) -> _Claims:
        rows = jax.random.choice(jax.random.fold_in(key, Draw.PROBES.value + b), len(x), (_PROBES,), p=weight)

        def visit(state: tuple[Array, _Claims]) -> tuple[Array, _Claims]:
            """Weigh the next few `pending` probes, and settle them up to the first that becomes a centre."""
            pending, claims = state
            places = jax.lax.top_k(pending.astype(float), _TOGETHER)[1]
            new = jax.vmap(is_dense)(rows[places]) & ~claims.covered[:, rows[places]].T & pending[places, None]
            first = jnp.argmax(new.any(1))
            centre = functools.partial(with_centre, rows[places[first]], new[first])
            claims = jax.lax.cond(new.any(), centre, lambda claims: claims, claims)
            pending = pending.at[places].set(new.any(1) & (jnp.arange(len(places)) > first))
            return pending & ~claims.covered[:, rows].all(0), claims

        pending = b * _PROBES + jnp.arange(_PROBES) < probes
        return jax.lax.while_loop(lambda state: state[0].any(), visit, (pending, claims))[1]

    shape = (len(sigmas), len(x))
    unused = jnp.broadcast_to(~jnp.isfinite(sigmas)[:, None], shape)
    start = _Claims(jnp.full(shape, capacity), unused, jnp.zeros(len(sigmas), int))
    islands = jax.lax.fori_loop(0, -(-probes // _PROBES), in_batches, start).islands
    exists = jax.vmap(lambda islands: jnp.zeros(capacity, bool).at[islands].max(weight > 0, mode="drop"))(islands)
    guess, island = jnp.divmod(jnp.argsort(~exists.ravel()), capacity)
    return Roots(islands, sigmas, guess, island, exists.sum())
