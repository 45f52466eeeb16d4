"""Greedy EM: rounds of EM steps and births. Every use of it in one space shares one compiled program."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxld._core.stage import stage
from jaxld.fit.batch import Batch
from jaxld.fit.births import add_cells
from jaxld.fit.cells import FEWEST, HEAVY, TAILS
from jaxld.fit.em import settle
from jaxld.fit.space import Space
from jaxld.fit.state import Fit, Tally

GROWING = 1.02  # times the most cells so far; fewer light ones are turnover


class Plan(NamedTuple):
    """Numbers are floats, since an integer would compile a program of its own."""

    steps: ArrayLike  # of EM in each round
    tails: float = TAILS
    selective: bool = True  # if not, there is one round, in which no cell is born or freed
    rounds: float = math.inf
    patience: float = math.inf  # rounds without progress
    room: float = math.inf  # live cells, past which it pauses
    pause: ArrayLike = False  # after each round


@stage(donate=("fit",))
def run_rounds(batch: Batch, space: Space, fit: Fit, plan: Plan, key: PRNGKeyArray) -> tuple[Fit, Bool[Array, ""]]:
    """The fit, and whether it has only paused. The last round has no births."""

    def one_round(state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
        fit, done, _ = state
        fit = settle(batch, space, fit, jnp.where(fit.live.sum() > 0, plan.steps, 0), plan.tails, plan.selective)
        fit = fit._replace(tally=_tallied(batch, fit))
        going = plan.selective & (done + 1 < plan.rounds) & (fit.tally.idle < plan.patience)
        fit = jax.lax.cond(going, lambda fit: add_cells(batch, space, fit, plan.tails, key), lambda fit: fit, fit)
        return fit, done + 1, going

    def goes_on(state: tuple[Fit, Array, Array]) -> Array:
        fit, done, going = state
        return (done == 0) | (going & (fit.live.sum() <= plan.room) & jnp.logical_not(plan.pause))

    fit, _, paused = jax.lax.while_loop(goes_on, one_round, (fit, jnp.zeros((), int), jnp.asarray(True)))
    return fit, paused


def _tallied(batch: Batch, fit: Fit) -> Tally:
    """Progress is more cells. Light ones count only if they take rows from a heavy one, which could hide a group."""
    last, live, mass = fit.tally, fit.live.sum(), jnp.where(fit.cells.mass >= HEAVY * batch.share, fit.cells.mass, 0)
    moved = jnp.sum(jnp.abs(mass - last.mass) * batch.evidence.sum() > FEWEST) > 0
    heavy = jnp.maximum(jnp.sum(mass > 0), last.heavy)
    progress = (heavy > last.heavy) | ((live > last.most * GROWING) & moved) | (last.rounds == 0)
    return Tally(last.rounds + 1, jnp.where(progress, 0, last.idle + 1), jnp.maximum(live, last.most), heavy, mass)
