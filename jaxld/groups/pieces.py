"""Pieces: small spherical models that together explain the rows, junk included.

Pieces sit in fixed slots, live ones first, and are visited in blocks, so work follows the live count.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._blocks import cut
from jaxld._linalg import Anchored, divide, peak, squared_distances, squared_norm

BLOCK = 32
HEAVY = 0.7  # a group of weight alpha is expected to show at least this share of it


class Pieces(eqx.Module):
    centre: Float[Array, "slots dim"]
    variance: Float[Array, " slots"]  # per coordinate
    mass: Float[Array, " slots"]  # zero in a free slot

    @classmethod
    def empty(cls, slots: int, dim: int) -> "Pieces":
        return cls(jnp.zeros((slots, dim)), jnp.ones(slots), jnp.zeros(slots))

    @classmethod
    def of(cls, mass: Array, centre: Array, variance: Array) -> "Pieces":
        """From moments. No variance is smaller than the centre's own rounding error."""
        rounding = (2 * jnp.finfo(centre.dtype).eps) ** 2 * squared_norm(centre) / centre.shape[-1]
        return cls(centre, jnp.maximum(variance, rounding + 1e-24), mass)

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    @property
    def slots(self) -> int:
        return len(self.mass)

    @property
    def height(self) -> Float[Array, " slots"]:
        """The log density at the centre, up to a constant."""
        return jnp.log(self.mass) - self.dim / 2 * jnp.log(self.variance)

    @property
    def end(self) -> Int[Array, ""]:
        """One past the last live slot."""
        return self.slots - jnp.argmax(jnp.append(self.mass[::-1] > 0, True))

    def __getitem__(self, index: Any) -> "Pieces":
        return jax.tree.map(lambda field: field[index], self)

    def put(self, index: Any, other: "Pieces") -> "Pieces":
        """With `other` in the slots `index`. Slots that do not exist are skipped."""
        return jax.tree.map(lambda mine, theirs: mine.at[index].set(theirs, mode="drop"), self, other)

    def only(self, keep: Bool[Array, " slots"]) -> "Pieces":
        return Pieces(self.centre, self.variance, jnp.where(keep, self.mass, 0))

    def packed(self) -> "Pieces":
        return self[jnp.argsort(-self.mass)]

    def extended(self, other: "Pieces") -> "Pieces":
        """With as many of `other`'s live pieces as fit after its own."""
        live = other.mass > 0
        return self.put(jnp.where(live, self.end + jnp.cumsum(live) - 1, self.slots), other)

    def distances(self, rows: Anchored) -> Float[Array, "slots rows"]:
        """Squared, and meaningless for free slots."""
        return squared_distances(self.centre, rows, jnp.where(self.mass > 0, self.dim * self.variance, jnp.inf))

    def anchored(self, x: Float[Array, "rows dim"]) -> Anchored:
        return Anchored.at(self.centre[0], x)

    def blocks(self, size: int = BLOCK) -> Int[Array, ""]:
        """How many blocks hold live pieces."""
        return (self.end + size - 1) // size

    def block(self, i: Array, size: int = BLOCK) -> tuple[Int[Array, " size"], "Pieces"]:
        """The slots of block `i`, and their pieces."""
        pieces = jax.tree.map(lambda field: cut(field, i * size, size), self)
        return i * size + jnp.arange(size), pieces


def fold_blocks(update: Callable[[Any, Array, Pieces], Any], start: Any, pieces: Pieces, size: int = BLOCK) -> Any:
    """Run `update(carry, slots, block)` over the blocks that hold live pieces."""
    return jax.lax.fori_loop(0, pieces.blocks(size), lambda i, carry: update(carry, *pieces.block(i, size)), start)


def best_piece(
    score: Callable[[Array, Pieces], Array], pieces: Pieces, rows: int
) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
    """Each row's highest `score(slots, block)` and the slot that has it; `pieces.slots` if none is finite."""

    def update(best: tuple[Array, Array], slots: Array, block: Pieces) -> tuple[Array, Array]:
        top, place = peak(score(slots, block))
        return jnp.maximum(top, best[0]), jnp.where(top > best[0], slots[0] + place, best[1])

    return fold_blocks(update, (jnp.full(rows, -jnp.inf), jnp.full(rows, pieces.slots)), pieces)


def gate(dim: int) -> float:
    """The squared distance, in variances, that holds a Gaussian's rows: five deviations, and at least 1.5 means."""
    return dim * max((1 - 2 / (9 * dim) + 5 * (2 / (9 * dim)) ** 0.5) ** 3, 1.5)


def row_mass(weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """The weight of a typical row."""
    return divide(weight.sum(), jnp.sum(weight > 0, dtype=weight.dtype))


def union(a: Pieces, b: Pieces) -> Pieces:
    """The piece with the moments of both."""
    part = divide(b.mass, a.mass + b.mass)
    gap = b.centre - a.centre
    variance = (1 - part) * a.variance + part * b.variance + part * (1 - part) * squared_norm(gap) / a.dim
    return Pieces(a.centre + part[..., None] * gap, variance, a.mass + b.mass)


def worth_of_split(
    part: Array, variances: tuple[Array, Array], squared_gap: Array, dim: int
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """What two pieces gain in log likelihood over their union, and what saying which is which costs, per row.

    `part` is the first one's share of their mass. No way of splitting one Gaussian gains more than it costs.
    """
    first, second = variances
    joint = part * first + (1 - part) * second + part * (1 - part) * squared_gap / dim
    gain = dim / 2 * (part * jnp.log(joint / first) + (1 - part) * jnp.log(joint / second))
    return gain, jax.scipy.special.entr(part) + jax.scipy.special.entr(1 - part)


def join_pairs(pieces: Pieces, partner: Int[Array, " slots"], cost: Float[Array, " slots"]) -> tuple[Pieces, Array]:
    """Merge each slot with its `partner` where neither has a cheaper merge on offer. Infinite cost offers none.

    Also returns the slot that each one went to.
    """
    slot = jnp.arange(pieces.slots)
    # A float's bits are ordered as it is. The slot replaces the last few, to break ties without a sort.
    rank = jax.lax.bitcast_convert_type(jnp.abs(cost).astype(jnp.float32), jnp.int32) & -pieces.slots | slot
    best = rank.at[partner].min(rank)
    leaves = jnp.isfinite(cost) & (best == rank) & (best[partner] == rank)
    merged = pieces.put(jnp.where(leaves, partner, pieces.slots), union(pieces[partner], pieces))
    return merged.only(~leaves), jnp.where(leaves, partner, slot)
