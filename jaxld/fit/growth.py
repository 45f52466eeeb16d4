"""Greedy EM: rounds of births and of EM steps, first for spheres and then with shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from jaxld._core.linalg import dot
from jaxld._core.stage import stage
from jaxld.fit.batch import Batch
from jaxld.fit.births import add_cells, directions
from jaxld.fit.em import Fit, em_step, without_redundant
from jaxld.fit.space import RANK, Space, balanced

EM_STEPS = 3  # between births: one for the new cells, and two for the others to take a freed one's rows
SHAPE_STEPS = 5  # shapes take longer to settle than centres
SHAPE_ROUNDS = 3  # the first has no births, since spheres explain too little to compete
GROWING = 1.02  # times the most cells so far; fewer is turnover
# Nats for each row and column that learned units must gain, in the columns that are too many for a shape to rescale.
# Pixels and principal components gain less, and are best left alone; columns in truly different units gain far more.
UNIT_PRICE = 0.5
PATIENCE = 2  # rounds without more cells


class _Growth(NamedTuple):
    fit: Fit
    space: Space
    most: Int[Array, ""]  # live cells so far
    idle: Int[Array, ""]
    rounds: Int[Array, ""]


@stage("slots")
def grow(batch: Batch, learn_units: ArrayLike, slots: int, key: PRNGKeyArray) -> tuple[Fit, Space, Array]:
    """Spheres that explain the batch, in the given units or in learned ones; and their log likelihood."""
    phase = jax.random.uniform(key)

    def one_round(state: _Growth) -> _Growth:
        signs = directions(state.space, state.fit)
        fit = add_cells(batch, state.space, state.fit, signs, state.rounds, phase)
        relearn = jnp.logical_and(learn_units, state.rounds > 0)
        space = jax.lax.cond(relearn, lambda: state.space.with_learned_units(batch, signs), lambda: state.space)
        fit = _settle(batch, space, fit, EM_STEPS)
        live = jnp.sum(fit.cells.counts > 0)
        idle = jnp.where(live > state.most * GROWING, 0, state.idle + 1)
        return _Growth(fit, space, jnp.maximum(live, state.most), idle, state.rounds + 1)

    space, zero = Space.round(batch, jnp.where(learn_units, balanced(batch, batch.local_scale), 1)), jnp.zeros((), int)
    fit = Fit.of(space, batch, jnp.full(len(batch.x), slots), slots)
    start = _Growth(fit._replace(total=jnp.logaddexp(*fit.junk_scores(space))), space, zero, zero, zero)
    fit, space, *_ = jax.lax.while_loop(lambda state: state.idle < PATIENCE, one_round, start)
    price = jnp.where(learn_units, UNIT_PRICE * jnp.maximum(batch.dim - RANK, 0), 0)
    return fit, space, dot(batch.evidence, fit.total - price)


@stage()
def take_shapes(batch: Batch, space: Space, fit: Fit, key: PRNGKeyArray) -> tuple[Space, Fit]:
    """Let each sphere take its own shape. Proposals with shapes then part the classes that one sphere had covered."""
    axes_key, key = jax.random.split(key)
    space, phase = space.with_shapes(batch, fit.cells.centres, fit.label, axes_key), jax.random.uniform(key)

    def one_round(turn: Array, fit: Fit) -> Fit:
        fit = jax.lax.cond(
            turn > 0, lambda: add_cells(batch, space, fit, directions(space, fit), turn, phase), lambda: fit
        )
        return _settle(batch, space, fit, SHAPE_STEPS)

    return space, jax.lax.fori_loop(0, SHAPE_ROUNDS, one_round, fit.in_space(space))


def _settle(batch: Batch, space: Space, fit: Fit, steps: int) -> Fit:
    """EM. A cell may be freed before any step but the first and the last."""

    def step(i: Array, fit: Fit) -> Fit:
        fit = jax.lax.cond((i > 0) & (i < steps - 1), lambda: without_redundant(batch, space, fit), lambda: fit)
        return em_step(batch, space, fit)

    return jax.lax.fori_loop(0, steps, step, fit)
