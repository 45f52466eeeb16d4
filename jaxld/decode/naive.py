"""NaiveClustering (Lemma 3.5): disjoint subsets of bounded width, one of which holds the inliers' core.

The paper compares all pairs of rows. Here a few random rows, the probes, are compared with a random batch. Some probe
is an inlier, and so has the core within the distance `reach`. A probe with that much weight near it, and no earlier
centre within `reach`, becomes a centre and takes the ball of twice that radius. Balls that share a row are joined.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.keys import Draw
from jaxld._core.linalg import Anchored, squared_distances, squared_norm
from jaxld._core.sample import draw
from jaxld._core.stage import stage
from jaxld.decode.worklist import Problem, pack
from jaxld.multifilter import Node

PROBES = 256  # drawn and weighed at a time
ROUNDING = 1.01  # of a squared distance


class _Clustering(NamedTuple):
    """At one guess of sigma; or at all of them, stacked."""

    label: Int[Array, "*guesses rows"]  # each row's subset, or `capacity` for none
    covered: Bool[Array, "*guesses rows"]  # whether it is within `reach` of a centre
    centres: Int[Array, "*guesses"]  # how many there are


@stage("capacity", "batch_size")
def naive_clustering(
    problem: Problem, guesses: Float[Array, " guesses"], capacity: int, batch_size: int
) -> tuple[Node, Int[Array, ""]]:
    """The roots for every finite guess of sigma, stacked and packed; and how many of the `capacity` are real."""
    x, weight, tails, key = problem
    index, batch_weight, step = draw(weight, batch_size, key, Draw.DENSITY)
    batch, reaches, is_guess = x[index], tails.reach * guesses, jnp.isfinite(guesses)
    core, log_inv_delta = tails.core * tails.mass, tails.surprise + jnp.log(2)
    enough = core - jnp.sqrt(2 * log_inv_delta * core * step)  # Chernoff's bound for the batch
    probe_count = log_inv_delta / jnp.maximum(core, tails.mass / 16)
    last_label = capacity // jnp.maximum(is_guess.sum(), 1) - 1  # further balls share it: a wide root is sound too

    def add_ball(state: _Clustering, distances: Array, reach: Array, is_centre: Array) -> _Clustering:
        ball = is_centre & (weight > 0) & (distances <= 2 * reach)
        touched = jnp.zeros(capacity + 1, bool).at[state.label].max(ball).at[capacity].set(False)
        label = jnp.where(ball | touched[state.label], jnp.minimum(state.centres, last_label), state.label)
        return _Clustering(label, state.covered | (is_centre & (distances <= reach)), state.centres + is_centre)

    def try_probes(number: Array, state: _Clustering) -> _Clustering:
        probes = jax.random.choice(jax.random.fold_in(key, Draw.PROBES.value + number), len(x), (PROBES,), p=weight)
        squares = squared_distances(x[probes], Anchored.at(x[probes[0]], batch), jnp.full(PROBES, reaches.min() ** 2))
        near = jax.vmap(lambda reach: jnp.where(squares <= ROUNDING * reach**2, batch_weight, 0).sum(1))(reaches)
        dense = is_guess[:, None] & (near >= enough) & (weight[probes] > 0)

        def waiting(state: _Clustering) -> Bool[Array, "guesses probes"]:
            return dense & ~state.covered[:, probes]

        def add_first_centre(state: _Clustering) -> _Clustering:
            first = jnp.argmax(waiting(state).any(0))
            distances = jnp.sqrt(squared_norm(x - x[probes[first]]))
            return jax.vmap(add_ball, (0, None, 0, 0))(state, distances, reaches, waiting(state)[:, first])

        return jax.lax.while_loop(lambda state: waiting(state).any(), add_first_centre, state)

    shape = len(guesses), len(x)
    start = _Clustering(jnp.full(shape, capacity), jnp.zeros(shape, bool), jnp.zeros(len(guesses), int))
    labels = jax.lax.fori_loop(0, jnp.ceil(probe_count / PROBES).astype(int), try_probes, start).label

    exists = jax.vmap(lambda label: jnp.zeros(capacity, bool).at[label].set(True, mode="drop"))(labels)
    guess, label = jnp.divmod(jax.lax.top_k(exists.ravel().astype(float), capacity)[1], capacity)
    roots = jax.vmap(lambda g, j: pack(Node.root(labels[g] == j, guesses[g], tails, x.shape[1])))(guess, label)
    return roots, exists.sum()
