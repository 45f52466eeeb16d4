"""The last EM, with one cell for each group; after meeting a required count, or following trusted rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, dot, normalise, squared_norm
from jaxld._core.stage import stage
from jaxld._core.stats import quantile
from jaxld.fit.batch import Batch
from jaxld.fit.cells import HEAVY, TAILS
from jaxld.fit.rounds import Plan, run_rounds
from jaxld.fit.space import Space
from jaxld.fit.state import Fit

STEPS = 3.0  # with more, a measured class drifts from its group towards whatever one cell fits best
STEPS_WITH_COUNT = 300.0  # at the most; groups that no valley parts overlap, and EM is then slow
GAUSSIAN = 200.0  # degrees of freedom for each dimension; heavier tails would draw overlapping means together
WALK = 3  # steps from the trusted rows; enough to cross a class of several cells
EVEN = 0.85  # how far the walk's density may fall within one class


def fit_classes(
    batch: Batch,
    space: Space,
    fit: Fit,
    owner: Int[Array, " cells"],
    parent: Int[Array, " cells"],
    count: int | None,
    spherical: bool,
    key: PRNGKeyArray,
) -> tuple[Space, Fit, Int[Array, " cells"]]:
    """The groups that `owner` names, heaviest first, and their parents."""
    tails = GAUSSIAN if (count and not spherical) or not len(space.basis) else TAILS
    plan = Plan(STEPS_WITH_COUNT if count else STEPS, tails, selective=False)
    fit, parent, halving_steps = _label_rows(batch, space, fit, owner, parent, count)
    held = _in_classes(fit) if count else None
    if spherical:
        space = _round_space(batch, space, False)
    if count and len(space.basis):  # halves start as spheres, as all cells do: with shapes they would stay slabs
        spheres = _round_space(batch, space, True)
        fit = run_rounds(batch, *_restarted(spheres, fit, held), plan._replace(steps=halving_steps), key)[0]
    start = _restarted(space, fit, held) if count or spherical else (space, fit)
    return space, run_rounds(batch, *start, plan, key)[0], parent


@stage()
def _in_classes(fit: Fit) -> Bool[Array, " rows"]:
    return fit.label < fit.slots


@stage("keep_units")
def _round_space(batch: Batch, space: Space, keep_units: bool) -> Space:
    return Space.round(batch, space.units if keep_units else jnp.ones_like(space.units))


@stage(donate=("fit",))
def _restarted(space: Space, fit: Fit, held: Array | None) -> tuple[Space, Fit]:
    """Ready for EM in this space. Rows that are `held` are never junk."""
    if held is not None:  # a cell that must cover several groups fits them poorly, but that does not make them junk
        space = dataclasses.replace(space, background=space.background - jnp.where(held, 1e3, 0))
    return space, fit.in_space(space)


@stage("count", donate=("fit",))
def _label_rows(
    batch: Batch, space: Space, fit: Fit, owner: Array, parent: Array, count: int | None
) -> tuple[Fit, Int[Array, " cells"], ArrayLike]:
    """A cell for each class, and its parent; and the steps that halves of classes need, if there are any."""
    slots, trusted = fit.slots, len(batch.x) > len(batch.index)
    order = jax.lax.top_k(sum_by_label(fit.cells.mass, owner, slots), slots)[1]
    place = jnp.argsort(order)
    label, parent = jnp.append(place[owner], slots)[fit.label], place[parent[order]]
    if trusted:
        label = jnp.where(_steered(batch, space, fit, label), 0, jnp.minimum(label + 1, slots))
        parent = jnp.append(0, parent[:-1] + 1)
    label, missing = _split_up_to(count, batch, space, label, slots) if count else (label, 0)
    return fit.relabelled(batch, label), parent, jnp.where(missing > 0, STEPS_WITH_COUNT, 0.0)


def _steered(batch: Batch, space: Space, fit: Fit, label: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    """The trusted rows' group: where a random walk from them goes, from row to cell to row, and groups mostly there.

    This parts classes that touch, and that would otherwise pass for one group.
    """
    odds = fit.responsibilities(slice(None), space.temperature) * (batch.evidence > 0)
    to_cell = divide(odds, odds.sum(0))
    sizes, trusted = dot(to_cell, batch.evidence), jnp.arange(len(label)) >= len(batch.index)
    density = jnp.where(trusted, 1.0, 0)
    for _ in range(WALK):
        density = dot(divide(dot(to_cell, density * batch.evidence), sizes), to_cell)
    # The densest rows of nearly the least weight are surely the group's, and a group's own are about equally dense.
    edge = quantile(density, batch.weight, batch.weight.sum() - HEAVY * batch.share)
    reached = (density >= EVEN * edge) & (label < fit.slots)
    mostly = sum_by_label(jnp.where(reached, 1, -1) * batch.weight, label, fit.slots + 1) > 0
    return reached | mostly[label] | trusted


def _split_up_to(count: int, batch: Batch, space: Space, label: Int[Array, " rows"], slots: int) -> tuple[Array, Array]:
    """Halve the most scattered heavy group along its longest axis, until there are `count`. Say how often."""
    mass = sum_by_label(batch.weight, label, slots)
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
