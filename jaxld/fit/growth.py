"""Greedy EM: rounds of births and of EM steps, first for spheres and then with shapes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import dot
from jaxld._core.result import is_traced
from jaxld._core.stage import either, repeat, stage
from jaxld.fit.batch import Batch
from jaxld.fit.births import MOST_BORN, add_cells, directions
from jaxld.fit.cells import FEWEST, HEAVY, TAILS
from jaxld.fit.em import Fit, settle
from jaxld.fit.space import Space, balanced

EM_STEPS = 3  # between births: one for the new cells, and two for the others to take a freed one's rows
SHAPE_STEPS = 5  # shapes take longer to settle than centres
SHAPE_ROUNDS = 3  # the first has no births, since spheres explain too little to compete
GROWING = 1.02  # times the most cells so far; fewer light ones are turnover
PATIENCE = 2  # rounds without progress


class _Tally(NamedTuple):
    rounds: Int[Array, ""]
    idle: Int[Array, ""]  # rounds since the last with progress
    most: Int[Array, ""]  # live cells so far
    heavy: Int[Array, ""]  # the most heavy ones
    mass: Float[Array, " slots"]  # of the heavy cells
    going: Bool[Array, ""]


def grow(batch: Batch, learn_units: ArrayLike, slots: int, most_slots: int, key: PRNGKeyArray) -> tuple[Space, Fit]:
    """Spheres that explain the batch, in the given units or in learned ones. Outside a trace, slots come as needed."""

    def one_round(state: tuple[Space, Fit, _Tally]) -> tuple[Space, Fit, _Tally]:
        space, fit, tally = state
        if fit.slots < most_slots and int(tally.most) + MOST_BORN > fit.slots:
            fit, tally = _widened(fit, tally, min(4 * fit.slots, most_slots))
        fit = add_cells(batch, space, fit, tally.rounds, key)
        space, fit = either(learn_units, lambda: _relearned(batch, space, fit, tally.rounds), lambda: (space, fit))
        fit = settle(batch, space, fit, EM_STEPS, TAILS, True)
        return space, fit, _tallied(batch, fit, tally)

    start = _start(batch, learn_units, most_slots if is_traced((batch, key)) else slots)
    return repeat(lambda state: state[2].going, one_round, start)[:2]


def take_shapes(
    batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"], key: PRNGKeyArray
) -> tuple[Space, Fit]:
    """Let each sphere take its own shape. Proposals with shapes then part the classes that one sphere had covered."""
    space, fit = _with_shapes(batch, space, fit, owner, key)

    def one_round(state: tuple[Fit, Any]) -> tuple[Fit, Any]:
        fit, turn = state
        fit = either(turn > 0, lambda: add_cells(batch, space, state[0], turn, key), lambda: fit)
        return settle(batch, space, fit, SHAPE_STEPS, TAILS, True), turn + 1

    return space, repeat(lambda state: state[1] < SHAPE_ROUNDS, one_round, (fit, np.zeros((), np.int32)))[0]


@stage("slots")
def _start(batch: Batch, learn_units: ArrayLike, slots: int) -> tuple[Space, Fit, _Tally]:
    space, zero = Space.round(batch, jnp.where(learn_units, balanced(batch, batch.local_scale), 1)), jnp.zeros((), int)
    background = dot(jax.nn.softmax(space.background, axis=0), batch.evidence) + 1
    tally = _Tally(zero, zero, zero, zero, jnp.zeros(slots), jnp.asarray(True))
    return space, Fit.empty(space, background, slots), tally


@stage(donate=("fit",))
def _relearned(batch: Batch, space: Space, fit: Fit, rounds: Int[Array, ""]) -> tuple[Space, Fit]:
    """Before the first round, there are no cells to learn from."""
    space = jax.lax.cond(rounds > 0, lambda: space.with_learned_units(batch, directions(space, fit)), lambda: space)
    return space, fit.in_space(space)


@stage()
def _tallied(batch: Batch, fit: Fit, last: _Tally) -> _Tally:
    """Progress is more cells. Light ones count only if they take rows from a heavy one, which could hide a group."""
    live, mass = jnp.sum(fit.cells.counts > 0), jnp.where(fit.cells.mass >= HEAVY * batch.share, fit.cells.mass, 0)
    moved = jnp.abs(mass - last.mass).max() * batch.evidence.sum() > FEWEST
    heavy = jnp.maximum(jnp.sum(mass > 0), last.heavy)
    idle = jnp.where((heavy > last.heavy) | ((live > last.most * GROWING) & moved), 0, last.idle + 1)
    return _Tally(last.rounds + 1, idle, jnp.maximum(live, last.most), heavy, mass, idle < PATIENCE)


@stage("slots")
def _widened(fit: Fit, tally: _Tally, slots: int) -> tuple[Fit, _Tally]:
    def pad(table: Array) -> Array:
        return jnp.pad(table, [(0, slots - len(table))] + [(0, 0)] * (table.ndim - 1))

    cells, scores, mass = jax.tree.map(pad, (fit.cells, fit.scores, tally.mass))
    cells = cells._replace(residual=jnp.where(cells.counts > 0, cells.residual, 1))
    label = jnp.where(fit.label < fit.slots, fit.label, slots)
    return fit._replace(cells=cells, scores=scores, label=label), tally._replace(mass=mass)


@stage()
def _with_shapes(batch: Batch, space: Space, fit: Fit, owner: Array, key: PRNGKeyArray) -> tuple[Space, Fit]:
    space = space.with_shapes(batch, fit.cells.centres, fit.label, owner, key)
    return space, fit.in_space(space)
