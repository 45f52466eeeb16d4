"""Two checks of the spheres' groups: whether the widest is flat junk, and whether the others need shapes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, log_add, squared_norm
from jaxld._core.stage import either, stage
from jaxld.fit.background import fitted_to
from jaxld.fit.batch import Batch, compare_mates
from jaxld.fit.cells import HEAVY, SLACK
from jaxld.fit.space import Space
from jaxld.fit.state import Fit

RUN = 256  # rows among which all pairs are compared
SHELL = 5  # times as wide as the tightest group; in many dimensions, like groups surround each other too
CORNER = 4  # mean squared distances; a uniform box has its corners at three
ABOUT = 0.1  # nats for each row; a Gaussian beats the best uniform by 0.18 in each dimension, and more in its tails
SIGNIFICANT = 5  # standard errors, for the worst of many groups


class _Survey(NamedTuple):
    centres: Float[Array, "cells dim"]  # of the groups
    wide: Bool[Array, " cells"]  # the cells of the widest group, and of any shells
    others: Bool[Array, " cells"]  # the other heavy groups
    around: Bool[Array, ""]  # whether those could lie within the wide ones
    round: Bool[Array, ""]
    others_round: Bool[Array, ""]


def check(batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"]) -> tuple[Space, Fit, Bool[Array, ""]]:
    """The fit with any plateau given to the background; and whether there are heavy groups, all of them round."""
    seen = _survey(batch, space, fit, owner)
    return either(seen.around, lambda: _without_plateau(batch, space, fit, seen), lambda: (space, fit, seen.round))


@stage()
def _survey(batch: Batch, space: Space, fit: Fit, owner: Int[Array, " cells"]) -> _Survey:
    slots, cells = fit.slots, fit.cells
    moves = cells.centres - cells.centres[owner]
    terms = cells.counts[:, None] * jnp.column_stack([moves, cells.residual + squared_norm(moves)])
    mass, count, sums = (sum_by_label(each, owner, slots) for each in (cells.mass, cells.counts, terms))
    means = divide(sums, count[:, None])
    centres, squares = cells.centres + means[:, :-1], means[:, -1] - squared_norm(means[:, :-1])
    heavy = mass >= HEAVY * batch.share
    tightest, widest = jnp.argmin(jnp.where(heavy, squares, jnp.inf)), jnp.argmax(jnp.where(heavy, squares, 0))
    # Scattered junk may have come apart into shells about the real groups.
    shell = squares > jnp.maximum(SHELL**2 * squares[tightest], squared_norm(centres - centres[tightest]))
    wide = shell | (jnp.arange(slots) == widest)
    near = heavy & ~wide & (squared_norm(centres - centres[widest]) <= CORNER * squares[widest])

    label = jnp.where(batch.evidence > 0, jnp.append(owner, slots)[fit.label], slots)
    wanted = heavy & (cells.residual <= batch.dim * (SLACK * batch.widest) ** 2) & (batch.dim > 1)
    shaped = wanted & ~_is_round(batch, space.rows.points, centres, label, count)
    shells, inside, unround, others_unround = jnp.stack([shell * mass, near, shaped, shaped & ~wide]).sum(1)
    around = (shells >= HEAVY * batch.share) | (inside > 0)  # lighter shells are junk as they are
    return _Survey(centres, wide[owner], heavy & ~wide, around, heavy[tightest] & (unround == 0), others_unround == 0)


@stage(donate=("fit",))
def _without_plateau(batch: Batch, space: Space, fit: Fit, survey: _Survey) -> tuple[Space, Fit, Bool[Array, ""]]:
    """A group about some of the others joins the background if that, fitted to it, predicts it about as well.

    The background starts with the extent of all the rows, which a single far one makes too large.
    """
    members = jnp.append(survey.wide, False)[fit.label]
    evidence, junk = jnp.where(members, batch.evidence, 0), fit.junk_scores(space)
    densities, surrounds = fitted_to(evidence, batch, space.rows, survey.centres)
    scores = densities + jnp.log(evidence.sum())
    gains = jnp.sum(evidence * (log_add(scores, fit.junk(space)) - fit.total + ABOUT), axis=1, where=members)
    flat = (gains > 0) & (gains == gains.max()) & jnp.any(surrounds & survey.others, axis=1)
    counts = fit.background + jnp.where(flat, evidence.sum(), 0)
    background = jnp.logaddexp(jnp.where(flat[:, None], scores, -jnp.inf), junk) - jnp.log(counts)[:, None]
    fit = fit.without(survey.wide & flat.any())._replace(background=counts)
    is_round = jnp.where(flat.any(), survey.others_round, survey.round)
    return dataclasses.replace(space, background=background), fit, is_round


def _is_round(
    batch: Batch, points: Array, centres: Array, label: Int[Array, " rows"], count: Array
) -> Bool[Array, " cells"]:
    """The spatial sign test: about a round group's centre squared cosines average 1 / dim, and about any other more."""

    def with_mates(cosines: Array, label: Array) -> tuple[Array, Array]:
        copy = cosines > jnp.where(batch.copies > 1, 0.9999, jnp.inf)
        pairs = (label[:, None] == label) & ~copy & ~np.eye(RUN, dtype=bool)
        cosines += 1 / jnp.maximum(count[label] - 1, 1)  # the centre is the rows' own mean
        return jnp.sum(batch.dim * cosines**2 - 1, axis=0, where=pairs), pairs.sum(0, dtype=float)

    order, terms = compare_mates(with_mates, batch, label, points - centres[label], RUN, 0)
    excess, number = (sum_by_label(term, label[order], len(count)) for term in terms)
    return excess <= 2 * SIGNIFICANT * batch.copies * jnp.sqrt(number)  # each pair is there twice, with variance 2
