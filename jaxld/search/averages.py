"""The last pass: each component's moments over all of the caller's rows. Derivatives flow through here alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._core.blocks import sum_by_label, sum_rows
from jaxld._core.linalg import safe_divide
from jaxld._core.rows import Rows
from jaxld._core.sample import Frame
from jaxld._core.shapes import score_one
from jaxld.search.components import Components

SHARERS = 3  # a row is shared among its likeliest components: given to one alone, it would push their means apart


class Averages(NamedTuple):
    """In the caller's columns and working units."""

    means: Float[Array, "k dim"]
    variances: Float[Array, " k"]  # per coordinate
    mass: Float[Array, " k"]


class Likeliest(NamedTuple):
    scores: Float[Array, "sharers rows"]  # falling
    labels: Int[Array, "sharers rows"]


def average(rows: Rows, frame: Frame, components: Components) -> Averages:
    """Each row is summed about its own component's centre, so that no distance between them costs precision."""
    centres, slots = components.centres, len(components.mass)

    def term(weight: Array, x: Array) -> Array:
        x, weight = frame.clean(x, weight)
        fixed, seen = jax.lax.stop_gradient(x), ~jnp.isnan(x)
        scores, labels = likeliest(components, fixed, gaps=frame.most_missing is not None)
        odds = jnp.exp(scores - jnp.maximum(scores[0], -1e30))
        shares = safe_divide(odds, odds.sum(0)) * weight

        def sums(share: Array, label: Array) -> Array:
            offsets = jnp.where(seen, x, centres[label]) - centres[label]
            terms = jnp.c_[offsets, seen, jnp.sum(offsets**2, axis=1), jnp.ones(len(x))]
            return sum_by_label(share[:, None] * terms, label, slots)

        return jax.lax.map(lambda sharer: sums(*sharer), (shares, labels)).sum(0)

    sums = sum_rows(term, rows.weight, rows.x)
    (first, seen), second, mass = jnp.split(sums[:, :-2], 2, axis=1), sums[:, -2], sums[:, -1]
    move = safe_divide(first, seen)
    seen_mass = jnp.sum(seen, axis=1, where=jnp.arange(seen.shape[1]) < frame.dim)
    return Averages(
        centres + move, safe_divide(jnp.maximum(second - jnp.sum(first * move, axis=1), 0), seen_mass), mass
    )


def likeliest(components: Components, x: Float[Array, "rows dim"], *, gaps: bool) -> Likeliest:
    """Each row's likeliest components among those whose threshold it is within."""
    centres, sigmas, thresholds, mass, _, shapes = components

    order = jax.lax.top_k(mass, len(mass))[1]

    def insert(turn: Array, top: Likeliest) -> Likeliest:
        k = order[turn]
        density, within = score_one(centres[k], sigmas[k], thresholds[k], shapes.take(k), x, gaps=gaps)
        score = jnp.where(within, density + jnp.log(mass[k]), -jnp.inf)
        # The new score goes in its place, and those that it beats move down.
        beaten = score > top.scores
        moves = jnp.roll(beaten, 1, axis=0) & (jnp.arange(SHARERS)[:, None] > 0)

        def placed(old: Array, new: Array) -> Array:
            return jnp.where(moves, jnp.roll(old, 1, axis=0), jnp.where(beaten, new, old))

        return Likeliest(placed(top.scores, score), placed(top.labels, k))

    start = Likeliest(jnp.full((SHARERS, len(x)), -jnp.inf), jnp.zeros((SHARERS, len(x)), int))
    return jax.lax.fori_loop(0, jnp.sum(mass > 0), insert, start)
