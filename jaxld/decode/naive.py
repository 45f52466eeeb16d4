"""NaiveClustering (Lemma 3.5): disjoint roots of bounded width, one of which holds the inliers' core."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxld._core.linalg import squared_norm
from jaxld._core.noise import Draw
from jaxld._core.sample import draw
from jaxld._core.stage import stage
from jaxld.multifilter import Node, Tails

_PROBES = 256  # drawn at a time


class Roots(eqx.Module):
    """Root i holds the rows with `islands[guess[i]] == island[i]`. Only the first `count` exist."""

    islands: Int[Array, "guesses rows"]
    sigmas: Float[Array, " guesses"]
    guess: Int[Array, " capacity"]
    island: Int[Array, " capacity"]
    count: Int[Array, ""]

    def node(self, i: Array | int, tails: Tails, dim: int) -> Node:
        return Node.root(self.islands[self.guess[i]] == self.island[i], self.sigmas[self.guess[i]], tails, dim)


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

    def visit(probe: Array, islands: Array, covered: Array, names: Array) -> tuple[Array, Array, Array]:
        near = jnp.where(squared_norm(batch - x[probe]) <= reaches[:, None] ** 2, batch_weight, 0)
        new = ~covered[:, probe] & (near.sum(1) >= enough)

        def add_centre() -> tuple[Array, Array, Array]:
            distance = jnp.where(new[:, None] & (weight > 0), jnp.sqrt(squared_norm(x - x[probe])), jnp.nan)
            # Out of names, further balls share the last one: a wider root, but still a sound one.
            claimed = jax.vmap(claim)(islands, jnp.minimum(names, capacity - 1), distance <= 2 * reaches[:, None])
            return claimed, covered | (distance <= reaches[:, None]), names + new

        return jax.lax.cond(new.any(), add_centre, lambda: (islands, covered, names))

    def in_batches(b: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows = jax.random.choice(jax.random.fold_in(key, Draw.PROBES.value + b), len(x), (_PROBES,), p=weight)

        def onward(step: tuple[Array, tuple]) -> tuple[Array, tuple]:
            """Visit one probe, and move to the next that no centre covers."""
            state = visit(rows[step[0]], *step[1])
            return jnp.argmax(jnp.append(~state[1][:, rows].all(0) & (jnp.arange(_PROBES) > step[0]), True)), state

        count = jnp.minimum(_PROBES, probes - b * _PROBES)
        return jax.lax.while_loop(lambda step: step[0] < count, onward, (jnp.zeros((), int), state))[1]

    shape = (len(sigmas), len(x))
    start = (
        jnp.full(shape, capacity),
        jnp.broadcast_to(~jnp.isfinite(sigmas)[:, None], shape),
        jnp.zeros(len(sigmas), int),
    )
    islands = jax.lax.fori_loop(0, -(-probes // _PROBES), in_batches, start)[0]
    exists = jax.vmap(lambda islands: jnp.zeros(capacity, bool).at[islands].max(weight > 0, mode="drop"))(islands)
    guess, island = jnp.divmod(jnp.argsort(~exists.ravel()), capacity)
    return Roots(islands, sigmas, guess, island, exists.sum())
