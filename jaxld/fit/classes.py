"""The last EM, with one cell for each group; after meeting a required count, or following trusted rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxld._core.linalg import divide, dot, normalise, squared_norm
from jaxld._core.stage import stage
from jaxld._core.stats import quantile
from jaxld.fit.batch import Batch
from jaxld.fit.cells import HEAVY, TAILS
from jaxld.fit.em import Fit, em_step
from jaxld.fit.gaussians import Gaussians
from jaxld.fit.space import Space

STEPS = 3  # with more, a measured class drifts from its group towards whatever one cell fits best
STEPS_WITH_COUNT = 30  # groups that no valley parts overlap, and EM is then slow
GAUSSIAN = 200.0  # degrees of freedom for each dimension; heavier tails would draw overlapping means together
WALK = 3  # steps from the trusted rows; enough to cross a class of several cells
EVEN = 0.85  # how far the walk's density may fall within one class


@stage("count", "spherical", "trusted", "dim")
def fit_classes(
    batch: Batch,
    space: Space,
    fit: Fit,
    owner: Int[Array, " cells"],
    parent: Int[Array, " cells"],
    count: int | None,
    spherical: bool,
    trusted: bool,
    dim: int,
) -> Gaussians:
    """The groups that `owner` names, heaviest first. `dim` is the number of the caller's columns."""
    slots, tails = fit.slots, GAUSSIAN if (count and not spherical) or not len(space.basis) else TAILS
    order = jax.lax.top_k(jax.ops.segment_sum(fit.cells.mass, owner, slots), slots)[1]
    place = jnp.zeros(slots, int).at[order].set(jnp.arange(slots))
    label, parent = jnp.append(place[owner], slots)[fit.label], place[parent[order]]
    if trusted:
        label = jnp.where(_steered(batch, space, fit, label), 0, jnp.minimum(label + 1, slots))
        parent = jnp.append(0, parent[:-1] + 1)
    missing = 0
    if count:
        label, missing = _split_up_to(count, batch, space, label, slots)

    def run(space: Space, fit: Fit, steps: ArrayLike) -> Fit:
        if count:  # a cell that must cover several groups fits them poorly, but that does not make them junk
            space = dataclasses.replace(space, background=space.background - jnp.where(label < slots, 1e3, 0))
        return jax.lax.fori_loop(
            0, steps, lambda _, fit: em_step(batch, space, fit, tails=tails, selective=False), fit.in_space(space)
        )

    fit = Fit.of(space, batch, label, slots)._replace(background=fit.background)
    if spherical:
        space = Space.round(batch, jnp.ones_like(space.units))
    elif count and len(space.basis):  # halves start as spheres, as all cells do: with shapes they would stay slabs
        fit = run(Space.round(batch, space.units), fit, jnp.where(missing > 0, STEPS_WITH_COUNT, 0))
    return Gaussians.of(batch, space, run(space, fit, STEPS_WITH_COUNT if count else STEPS), parent, dim)


def _steered(batch: Batch, space: Space, fit: Fit, label: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    """The trusted rows' group: where a random walk from them goes, from row to cell to row, and groups mostly there.

    This parts classes that touch, and that would otherwise pass for one group.
    """
    odds = fit.responsibilities(space.temperature) * (batch.evidence > 0)
    to_cell = divide(odds, odds.sum(0))
    sizes, trusted = dot(to_cell, batch.evidence), jnp.arange(len(label)) >= len(batch.index)
    density = jnp.where(trusted, 1.0, 0)
    for _ in range(WALK):
        density = dot(divide(dot(to_cell, density * batch.evidence), sizes), to_cell)
    # The densest rows of nearly the least weight are surely the group's, and a group's own are about equally dense.
    edge = quantile(density, batch.weight, batch.weight.sum() - HEAVY * batch.share)
    reached = (density >= EVEN * edge) & (label < fit.slots)
    mostly = jax.ops.segment_sum(jnp.where(reached, 1, -1) * batch.weight, label, fit.slots + 1) > 0
    return reached | mostly[label] | trusted


def _split_up_to(count: int, batch: Batch, space: Space, label: Int[Array, " rows"], slots: int) -> tuple[Array, Array]:
    """Halve the most scattered heavy group along its longest axis, until there are `count`. Say how often."""
    mass = jax.ops.segment_sum(batch.weight, label, slots)
    heavy = jnp.sum(mass >= jnp.minimum(HEAVY * batch.share, mass[0]))
    label = jnp.where(label < heavy, label, jnp.minimum(label + jnp.maximum(count - heavy, 0), slots))

    def split(new: Array, label: Array) -> Array:
        own = (label == jnp.arange(count)[:, None]) * (label < new) * batch.evidence
        offsets = space.rows.offsets - divide(dot(own, space.rows.offsets), own.sum(1, keepdims=True))[label]
        offsets = jnp.where((label == jnp.argmax(dot(own, squared_norm(offsets))))[:, None], offsets, 0)

        def sharpen(_: Array, axis: Array) -> Array:
            return normalise(dot(batch.evidence * dot(offsets, axis), offsets))

        axis = jax.lax.fori_loop(0, 16, sharpen, offsets[jnp.argmax(batch.evidence * squared_norm(offsets))])
        return jnp.where(dot(offsets, axis) > 0, new, label)

    return jax.lax.fori_loop(heavy, count, split, label), count - heavy
