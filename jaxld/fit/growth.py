"""Growing the cells: first as spheres, and then with shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.stage import either, is_traced, repeat, stage
from jaxld.fit.batch import Batch
from jaxld.fit.births import MOST_BORN, directions
from jaxld.fit.rounds import Plan, run_rounds
from jaxld.fit.space import Space, balanced
from jaxld.fit.state import Fit

# Three steps between births: one for the new cells, and two for the others to take a freed one's rows.
SPHERES = Plan(steps=3.0, patience=2.0)
SHAPES = Plan(steps=5.0, rounds=3.0)  # shapes take longer to settle than centres


def grow(batch: Batch, learn_units: ArrayLike, slots: int, most_slots: int, key: PRNGKeyArray) -> tuple[Space, Fit]:
    """Spheres that explain the batch, in the given units or in learned ones. Outside a trace, slots come as needed."""

    def resume(state: tuple[Space, Fit, Any]) -> tuple[Space, Fit, Any]:
        space, fit, _ = state
        if fit.slots < most_slots and np.count_nonzero(fit.cells.counts) + MOST_BORN > fit.slots:
            fit = _widened(fit, min(4 * fit.slots, most_slots))
        space, fit = either(learn_units, lambda: _relearned(batch, space, fit), lambda: (space, fit))
        room = float(fit.slots - MOST_BORN) if fit.slots < most_slots else math.inf
        return space, *run_rounds(batch, space, fit, SPHERES._replace(room=room, pause=learn_units), key)

    units = either(learn_units, lambda: _local_units(batch), lambda: np.ones(batch.median.shape, batch.x.dtype))
    start = _start(batch, units, most_slots if is_traced((batch, key)) else slots)
    return repeat(lambda state: state[2], resume, (*start, True))[:2]


def take_shapes(
    batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"], key: PRNGKeyArray
) -> tuple[Space, Fit]:
    """Let each sphere take its own shape. Proposals with shapes then part the classes that one sphere had covered."""
    space, fit = _with_shapes(batch, space, fit, owner, key)
    return space, run_rounds(batch, space, fit, SHAPES, key)[0]


@stage()
def _local_units(batch: Batch) -> Float[Array, " dim"]:
    return balanced(batch, batch.local_scales())


@stage("slots")
def _start(batch: Batch, units: Float[ArrayLike, " dim"], slots: int) -> tuple[Space, Fit]:
    space = Space.round(batch, jnp.asarray(units))
    box = jnp.sum(jax.nn.sigmoid(jnp.subtract(*space.background)) * batch.evidence)
    return space, Fit.empty(space, jnp.stack([box, jnp.maximum(batch.evidence.sum() - box, 0)]) + 1, slots)


@stage(donate=("fit",))
def _relearned(batch: Batch, space: Space, fit: Fit) -> tuple[Space, Fit]:
    """The first round gives birth to cells, and the second fits them. Until then there are none to learn from."""
    learned = fit.tally.rounds > 1
    space = jax.lax.cond(learned, lambda: space.with_learned_units(batch, directions(space, fit)), lambda: space)
    return space, fit.in_space(space)


@stage("slots")
def _widened(fit: Fit, slots: int) -> Fit:
    def pad(table: Array) -> Array:
        return jnp.pad(table, [(0, slots - len(table))] + [(0, 0)] * (table.ndim - 1))

    cells, scores, mass = jax.tree.map(pad, (fit.cells, fit.scores, fit.tally.mass))
    cells = cells._replace(residual=jnp.where(cells.counts > 0, cells.residual, 1))
    label = jnp.where(fit.label < fit.slots, fit.label, slots)
    return fit._replace(cells=cells, scores=scores, label=label, tally=fit.tally._replace(mass=mass))


@stage()
def _with_shapes(batch: Batch, space: Space, fit: Fit, owner: Array, key: PRNGKeyArray) -> tuple[Space, Fit]:
    space = space.with_shapes(batch, fit.cells.centres, fit.label, owner, key)
    return space, fit.in_space(space)
