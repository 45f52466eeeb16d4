"""The two halves of EM for pieces: which piece explains each row, and the pieces that explain the rows better.

A piece is a Student-t whose tails are heavy in few dimensions, as measured classes' are, and nearly Gaussian in many.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._blocks import map_rows, scan_rows
from jaxld._linalg import Anchored, divide, dot, root, squared_norm
from jaxld._stage import stage
from jaxld.groups.pieces import BLOCK, Pieces, best_piece, gate, row_mass

WIDTH = 8 * BLOCK  # each row needs several numbers for each piece of a block


class Shape(NamedTuple):
    """A piece's degrees of freedom, and the squared distance, in variances, past which it explains nothing."""

    freedom: float
    reach: float

    @classmethod
    def usual(cls, dim: int) -> "Shape":
        # The reach is well beyond `gate`, or a piece on rows of uneven length would shrink onto the shortest.
        return cls(2.0 * max(2, dim), gate(dim) + 2 * dim)

    @classmethod
    def generous(cls, dim: int) -> "Shape":
        return cls(cls.usual(dim).freedom, 9 * gate(dim))

    @classmethod
    def gaussian(cls, dim: int) -> "Shape":
        return cls(200.0 * dim, 1e30)


class Labels(NamedTuple):
    """Each row's piece and its distance from it: one past the last slot, and infinity, if no piece reaches it."""

    slot: Int[Array, " rows"]
    distance: Float[Array, " rows"]

    def within(self, thresholds: Float[Array, " slots"]) -> Int[Array, " rows"]:
        """`slot`, with no piece for the rows beyond their own's threshold."""
        return jnp.where(self.distance <= thresholds[self.slot], self.slot, len(thresholds))


def _log_density(block: Pieces, rows: Anchored, shape: Shape) -> tuple[Array, Array]:
    """Each piece's weighted log density at each row, up to a constant; and the `base` that it is a power of."""
    base = 1 + block.distances(rows) * (1 / (shape.freedom * block.variance))[:, None]
    density = block.height[:, None] - (shape.freedom + block.dim) / 2 * jnp.log(base)
    return jnp.where(base <= 1 + shape.reach / shape.freedom, density, -jnp.inf), base


@stage()
def assign(pieces: Pieces, x: Float[Array, "rows dim"], shape: Shape) -> Labels:
    """The piece that explains each row best."""

    def for_rows(x: Array) -> tuple[Array, Array]:
        rows = pieces.anchored(x)
        return best_piece(lambda _, block: _log_density(block, rows, shape)[0], pieces, len(x))

    density, slot = map_rows(for_rows, x, width=WIDTH)
    # The density tells the distance, which saves a pass over the rows.
    scaled = shape.freedom * jnp.expm1(2 * (pieces.height[slot] - density) / (shape.freedom + pieces.dim))
    return Labels(slot, jnp.where(slot < pieces.slots, root(scaled * pieces.variance[slot]), jnp.inf))


def refit(pieces: Pieces, x: Float[Array, "rows dim"], weight: Float[Array, " rows"], shape: Shape) -> Pieces:
    """One EM step. A piece with under two and a half rows is freed."""

    def terms(odds: Array, inverse: Array, base: Array, weight: Array, x: Array) -> tuple[Array, ...]:
        share = weight * inverse
        pull = odds * share / base
        return dot(odds, share), dot(odds, share * weight), pull.sum(1), dot(pull, x)

    dim = pieces.dim
    mass, squared, pulled, first = _expected_sums(terms, [(), (), (), (dim,)], pieces, x, weight, shape)
    typical = divide(squared, mass)  # the weight of one of its own rows
    live = mass > 2.5 * jnp.maximum(typical, row_mass(weight))
    move = jnp.where(live[:, None], divide(first, pulled[:, None]) - pieces.centre, 0)
    # The pulls are the weights over `base`, so their average of `base` needs no sum of its own.
    variance = ((divide(mass, pulled) - 1) * shape.freedom * pieces.variance - squared_norm(move)) / dim
    # Part of the move may be the sum's rounding, and a piece on identical rows must still reach them afterwards.
    rounding = (1024 * jnp.finfo(x.dtype).eps) ** 2 * squared_norm(pieces.centre)
    variance = jnp.maximum(variance, jnp.minimum(squared_norm(move), rounding) / dim)
    unbiased = jnp.where(live, variance * divide(mass, mass - typical), 1)
    return Pieces.of(jnp.where(live, mass, 0), pieces.centre + move, unbiased)


def worth(pieces: Pieces, x: Float[Array, "rows dim"], weight: Float[Array, " rows"]) -> Float[Array, " slots"]:
    """The log likelihood that would be lost if a piece's mass went to all the others in proportion."""

    def terms(odds: Array, inverse: Array, _: Array, weight: Array, __: Array) -> tuple[Array]:
        return (dot(-jnp.log1p(-jnp.minimum(odds * inverse, 0.999)), weight),)

    lost, total = _expected_sums(terms, [()], pieces, x, weight, Shape.usual(pieces.dim))[0], pieces.mass.sum()
    return lost + total * jnp.log1p(-jnp.minimum(pieces.mass / total, 0.9))


def _expected_sums(
    terms: Callable[..., tuple[Array, ...]],
    shapes: list[tuple[int, ...]],
    pieces: Pieces,
    x: Array,
    weight: Array,
    shape: Shape,
) -> tuple[Array, ...]:
    """For each piece, `terms(odds, inverse, base, weight, x)` over all rows. It owns `odds * inverse` of a row."""
    blocks = pieces.blocks()

    def zeros(count: int) -> tuple[Array, ...]:
        return tuple(jnp.zeros((count, *each)) for each in shapes)

    def add_rows(sums: tuple[Array, ...], weight: Array, x: Array) -> tuple[tuple[Array, ...], None]:
        rows = pieces.anchored(x)

        # Out along the blocks to total each row's density, then back to share the row out. The turn does both.
        def visit(i: Array, state: tuple) -> tuple:
            sums, top, total = state
            slots, block = pieces.block(jnp.minimum(i, 2 * blocks - 2 - i))
            density, base = _log_density(block, rows, shape)
            higher = jnp.maximum(top, density.max(0))
            odds = jnp.exp(density - higher)
            total = jnp.where(i < blocks, total * jnp.exp(top - higher) + odds.sum(0), total)

            def share_out() -> tuple[Array, ...]:
                return terms(odds, divide(jnp.ones(()), total), base, weight, x)

            found = jax.lax.cond(i >= blocks - 1, share_out, lambda: zeros(BLOCK))
            return tuple(old.at[slots].add(new) for old, new in zip(sums, found, strict=True)), higher, total

        return jax.lax.fori_loop(0, 2 * blocks - 1, visit, (sums, jnp.full(len(x), -1e30), jnp.zeros(len(x))))[0], None

    return scan_rows(add_rows, zeros(pieces.slots), WIDTH, weight, x)[0]
