"""The ball filter's margins are wide, and so are its charges. They are paid back once its rows prove too far away."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.stats import squares_from
from jaxld.multifilter import Node, Outcome, Stage, Tails, Verdict


class Cleared(NamedTuple):
    """The rows that the ball filter dropped on the way to a node, and what they still cost of its `kept`."""

    rows: Bool[Array, "... rows"]
    charge: Float[Array, "..."]


def refund(
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    tails: Tails,
    node: Node,
    outcome: Outcome,
    past: Cleared,
) -> tuple[Outcome, Cleared]:
    """If the node holds the inliers, they are all within their own radius of its ball."""
    leaf, first = outcome.leaf, outcome.children[0]
    by_ball = (outcome.verdict == Verdict.FILTER) & (outcome.stage == Stage.BALL)
    rows, charge = past.rows | (by_ball & node.keep & ~first.keep), past.charge + by_ball * (node.kept - first.kept)

    def within_reach() -> Array:
        near = squares_from(x, leaf.mean) <= (leaf.radius + tails.radius * node.sigma) ** 2
        return jnp.minimum(jnp.sum(weight, where=rows & near) / tails.mass, charge)

    left = jax.lax.cond((charge > 0) & (outcome.verdict >= Verdict.FILTER), within_reach, lambda: charge)
    children = tuple(dataclasses.replace(child, kept=child.kept + charge - left) for child in outcome.children)
    return dataclasses.replace(outcome, children=children), Cleared(rows, left)
