"""The columns' units: learned ones compete with the given ones on the objective."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxld._core.linalg import dot
from jaxld._core.stage import either, stage
from jaxld.fit.batch import Batch
from jaxld.fit.births import directions
from jaxld.fit.merging import Overlap
from jaxld.fit.space import RANK, Space
from jaxld.fit.state import Fit

# Nats for each row and column that learned units must gain, in the columns that are too many for a shape to rescale.
# Pixels and principal components gain less, and are best left alone; columns in truly different units gain far more.
UNIT_PRICE = 0.5
FORESEEN = 0.25  # of that gain; where cells have tiled one wide column, they show about a third of it


class Spheres(NamedTuple):
    """Round cells and their groups, in one guess of the units."""

    space: Space
    fit: Fit
    round: Bool[Array, ""]  # whether the groups are
    overlap: Overlap
    owner: Int[Array, " cells"]


def in_better_units(batch: Batch, spheres: Callable[[ArrayLike], Spheres], traced: bool) -> Spheres:
    """`spheres(False)`, or `spheres(True)` in learned units. That is not tried if it is not needed, or cannot win."""

    def compete(best: Spheres, learn_units: ArrayLike) -> Spheres:
        new = spheres(learn_units)
        return either(_wins(batch, new.fit.total, best.fit.total, learn_units), lambda: new, lambda: best)

    def doubtful(best: Spheres) -> Any:
        return either(best.round, lambda: False, lambda: _could_win(batch, best.space, best.fit))

    if not traced:
        return compete(given, True) if doubtful(given := spheres(False)) else given

    def attempt(state: tuple[Spheres, Array]) -> tuple[Spheres, Array]:  # a loop, so that it is compiled once
        return compete(state[0], state[1] > 0), state[1] + 1

    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(spheres, False)), jnp.zeros((), int)
    return jax.lax.while_loop(lambda state: (state[1] == 0) | ((state[1] == 1) & doubtful(state[0])), attempt, start)[0]


def _price(batch: Batch) -> Array:
    return UNIT_PRICE * jnp.maximum(batch.dim - RANK, 0)


@stage()
def _wins(batch: Batch, new: Array, old: Array, learned: ArrayLike) -> Bool[Array, ""]:
    return jnp.logical_not(learned) | (dot(batch.evidence, new - old - _price(batch)) > 0)


@stage()
def _could_win(batch: Batch, space: Space, fit: Fit) -> Bool[Array, ""]:
    """Whether units learned from the present cells would gain enough. Those cells have adapted to the given ones."""
    signs = directions(space, fit)
    variances, factors = dot(batch.evidence, signs**2), space.with_learned_units(batch, signs).units / space.units
    gain = batch.dim / 2 * jnp.log(variances.sum() / jnp.sum(variances / factors**2))
    return (gain >= FORESEEN * _price(batch)) | (batch.dim <= RANK)
