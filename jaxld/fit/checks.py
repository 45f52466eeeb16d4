"""Two checks of the spheres' groups: whether the widest is flat junk, and whether the others need shapes."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, squared_norm
from jaxld._core.stage import stage
from jaxld.fit.background import fitted_to
from jaxld.fit.batch import Batch, cosines_within
from jaxld.fit.cells import HEAVY, SLACK
from jaxld.fit.em import Fit
from jaxld.fit.space import Space

RUN = 256  # rows among which all pairs are compared
SHELL = 5  # times as wide as the tightest group; in many dimensions, like groups surround each other too
ABOUT = 0.1  # nats for each row; a Gaussian beats the best uniform by 0.18 in each dimension, and more in its tails
SIGNIFICANT = 5  # standard errors, for the worst of many groups


@stage(donate=("fit",))
def check(batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"]) -> tuple[Space, Fit, Bool[Array, ""]]:
    """The fit with any plateau given to the background; and whether there are heavy groups, all of them round."""
    slots, cells = fit.slots, fit.cells
    mass, count = (sum_by_label(each, owner, slots) for each in (cells.mass, cells.counts))
    moves = sum_by_label(cells.counts[:, None] * (cells.centres - cells.centres[owner]), owner, slots)
    centres, heavy = cells.centres + divide(moves, count[:, None]), mass >= HEAVY * batch.share
    label = jnp.where(batch.evidence > 0, jnp.append(owner, slots)[fit.label], slots)
    offsets = space.rows.points - centres[label]
    scatter = sum_by_label(batch.evidence * squared_norm(offsets), label, slots)
    squares = divide(scatter, count)
    tightest = jnp.argmin(jnp.where(heavy, squares, jnp.inf))
    # Scattered junk may have come apart into shells about the real groups.
    shell = squares > jnp.maximum(SHELL**2 * squares[tightest], squared_norm(centres - centres[tightest]))
    wide = shell | (jnp.arange(slots) == jnp.argmax(jnp.where(heavy, squares, 0)))
    others = heavy & ~wide
    space, fit, flat = _without_plateau(batch, space, fit, wide[owner], centres, others)
    heavy = jnp.where(flat, others, heavy)
    wanted = heavy & (cells.residual <= batch.dim * (SLACK * batch.widest) ** 2)
    is_round = _is_round(batch, space.rows.points, centres, label, count)
    return space, fit, heavy.any() & (jnp.all(~wanted | is_round) | (batch.dim == 1))


def _without_plateau(
    batch: Batch, space: Space, fit: Fit, own: Bool[Array, " cells"], centres: Array, others: Bool[Array, " cells"]
) -> tuple[Space, Fit, Bool[Array, ""]]:
    """A group about some of the `others` joins the background if that, fitted to it, predicts it about as well.

    The background starts with the extent of all the rows, which a single far one makes too large.
    """
    members = jnp.append(own, False)[fit.label]
    evidence, junk = jnp.where(members, batch.evidence, 0), fit.junk_scores(space)
    densities, surrounds = fitted_to(evidence, batch, space.rows, centres)
    scores = densities + jnp.log(evidence.sum())
    gains = jnp.sum(evidence * (jnp.logaddexp(scores, jnp.logaddexp(*junk)) - fit.total + ABOUT), axis=1, where=members)
    flat = (gains > 0) & (gains == gains.max()) & jnp.any(surrounds & others, axis=1)
    counts = fit.background + jnp.where(flat, evidence.sum(), 0)
    background = jnp.logaddexp(jnp.where(flat[:, None], scores, -jnp.inf), junk) - jnp.log(counts)[:, None]
    fit = fit.without(own & flat.any())._replace(background=counts)
    return dataclasses.replace(space, background=background), fit, flat.any()


def _is_round(
    batch: Batch, points: Array, centres: Array, label: Int[Array, " rows"], count: Array
) -> Bool[Array, " cells"]:
    """The spatial sign test: about a round group's centre squared cosines average 1 / dim, and about any other more."""
    order, cosines = cosines_within(batch, label, points, centres, RUN, 0)
    label = label[order]
    copy = cosines > jnp.where(batch.copies > 1, 0.9999, jnp.inf)
    pairs = (label[..., None] == label[:, None]) & ~copy & ~jnp.eye(RUN, dtype=bool)
    cosines += divide(jnp.ones(()), count - 1)[label][..., None]  # the centre is the rows' own mean
    terms = jnp.stack([jnp.sum(batch.dim * cosines**2 - 1, axis=2, where=pairs), pairs.sum(2, dtype=float)], axis=2)
    excess, number = sum_by_label(terms.reshape(-1, 2), label.ravel(), len(count)).T
    return excess <= 2 * SIGNIFICANT * batch.copies * jnp.sqrt(number)  # each pair is there twice, with variance 2
