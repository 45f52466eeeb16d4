"""Two checks of the spheres' groups: whether the widest is flat junk, and whether the others need shapes."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxld._core.linalg import divide, dot, normalise, squared_norm
from jaxld._core.stage import stage
from jaxld.fit.background import BOXED, box_height
from jaxld.fit.batch import Batch
from jaxld.fit.cells import HEAVY, SLACK
from jaxld.fit.em import Fit
from jaxld.fit.space import Space

RUN = 256  # rows among which all pairs are compared
SIGNIFICANT = 5  # standard errors, for the worst of many groups


@stage()
def check(batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"]) -> tuple[Space, Fit, Bool[Array, ""]]:
    """The fit with any plateau given to the background; and whether there are heavy groups, all of them round."""
    slots, cells = fit.slots, fit.cells
    mass, count = (jax.ops.segment_sum(each, owner, slots) for each in (cells.mass, cells.count))
    moves = jax.ops.segment_sum(cells.count[:, None] * (cells.centres - cells.centres[owner]), owner, slots)
    centres, heavy = cells.centres + divide(moves, count[:, None]), mass >= HEAVY * batch.share
    label = jnp.where(batch.evidence > 0, jnp.append(owner, slots)[fit.label], slots)
    offsets = space.rows.points - centres[label]
    if offsets.shape[1] <= BOXED:
        scatter = jax.ops.segment_sum(batch.evidence * squared_norm(offsets), label, slots)
        widest = jnp.argmax(jnp.where(heavy, divide(scatter, count), 0))
        others = heavy & (jnp.arange(slots) != widest)
        space, fit, flat = _without_plateau(batch, space, fit, owner == widest, centres[widest], centres, others)
        heavy = jnp.where(flat, others, heavy)
    wanted = heavy & (cells.residual <= batch.dim * (SLACK * batch.widest) ** 2)
    return space, fit, heavy.any() & (jnp.all(~wanted | _is_round(batch, offsets, label, count)) | (batch.dim == 1))


def _without_plateau(
    batch: Batch, space: Space, fit: Fit, own: Bool[Array, " cells"], centre: Array, centres: Array, others: Array
) -> tuple[Space, Fit, Bool[Array, ""]]:
    """A group about the `others` is background if a box predicts it better. One far row makes the bounding box useless."""
    members, offsets = jnp.append(own, False)[fit.label], space.rows.points - centre
    evidence = jnp.where(members, batch.evidence, 0)
    count = evidence.sum()
    # A uniform's half-width is the root of three times its variance, which so many rows know to 1 / root(5 count).
    reach = jnp.sqrt(3 * divide(dot(evidence, offsets**2), count)) * (1 + jax.lax.rsqrt(count + 1))

    def holds(offsets: Array) -> Array:
        return jnp.all(jnp.abs(offsets) <= reach, axis=1)

    box, junk = (
        jnp.where(holds(offsets), jnp.log(count) + box_height(batch, 2 * reach), -jnp.inf),
        fit.junk_scores(space),
    )
    gain = jnp.sum(evidence * (jnp.logaddexp(box, jnp.logaddexp(*junk)) - fit.total), where=members)
    flat = (gain > 0) & jnp.any(others & holds(centres - centre))
    background = fit.background.at[0].add(jnp.where(flat, count, 0))
    boxes = jnp.logaddexp(jnp.where(flat, box, -jnp.inf), junk[0]) - jnp.log(background[0])
    fit = fit.without(own & flat)._replace(background=background)
    return dataclasses.replace(space, background=space.background.at[0].set(boxes)), fit, flat


def _is_round(batch: Batch, offsets: Array, label: Int[Array, " rows"], count: Array) -> Bool[Array, " cells"]:
    """The spatial sign test: about a round group's centre squared cosines average 1 / dim, and about any other more."""
    order = jnp.argsort(label)[: len(label) // RUN * RUN].reshape(-1, RUN)
    label, signs = label[order], normalise(offsets[order])
    cosines = dot(signs, signs.mT)
    copy = cosines > jnp.where(batch.copies > 1, 0.9999, jnp.inf)
    pairs = (label[..., None] == label[:, None]) & ~copy & ~jnp.eye(RUN, dtype=bool)
    cosines += divide(jnp.ones(()), count - 1)[label][..., None]  # the centre is the rows' own mean
    terms = jnp.stack([jnp.sum(batch.dim * cosines**2 - 1, axis=2, where=pairs), pairs.sum(2, dtype=float)], axis=2)
    excess, number = jax.ops.segment_sum(terms.reshape(-1, 2), label.ravel(), len(count)).T
    return excess <= 2 * SIGNIFICANT * batch.copies * jnp.sqrt(number)  # each pair is there twice, with variance 2
