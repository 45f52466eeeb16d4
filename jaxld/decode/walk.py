"""List-Decode-Gaussian's loop: pure steps over a stack of subsets, run by a Python worklist or all in one go."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from jaxld._core.blocks import compact
from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld.decode.naive import Roots
from jaxld.decode.refund import Cleared, refund
from jaxld.decode.tree import Tree
from jaxld.multifilter import Leaf, Node, Outcome, Tails, Verdict, main_subroutine
from jaxld.multifilter.spectral import MAX_DEPTH

STEPS_PER_LEAF = 4
SHRINK = 4  # the worklist copies nodes out once they have this many times fewer rows than their array
FEWEST_COPIED = 4096  # rows; a step on fewer is hardly quicker
STRIDE = 8  # steps between visits to the host; a walk that ends sooner is not worth a second program for copies


class Forest(eqx.Module):
    """The first `count` leaves are real. Unless `complete`, some node became a leaf for want of steps or room."""

    leaves: Leaf
    count: Int[Array, ""]
    complete: Bool[Array, ""]
    skipped_from: Float[Array, ""]  # the least sigma of a root that found no room at all; else infinite

    @property
    def real(self) -> Bool[Array, " capacity"]:
        return jnp.arange(len(self.leaves.mass)) < self.count


class Problem(NamedTuple):
    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"]
    roots: Roots
    tails: Tails
    key: PRNGKeyArray


class Waiting(NamedTuple):
    """A node, and what the walk remembers with it."""

    node: Node
    cleared: Cleared
    parent: Int[Array, ""]

    @classmethod
    def root(cls, problem: Problem, i: Array | int) -> "Waiting":
        node = problem.roots.node(i, problem.tails, problem.x.shape[1])
        return cls(node, Cleared(jnp.zeros_like(node.keep), jnp.zeros(())), jnp.full((), -1, int))

    def packed(self) -> tuple[UInt8[Array, " rows"], Float[Array, " numbers"]]:
        """As its masks and its numbers. Moving each field on its own would be a kernel of its own to compile."""
        masks = self.node.keep.astype(jnp.uint8) + 2 * self.cleared.rows.astype(jnp.uint8)
        return masks, ravel_pytree(eqx.filter(self, lambda field: field.dtype != bool))[0]

    def unpack(self, packed: tuple[Array, Array]) -> "Waiting":
        """Another of this shape."""
        node, cleared, parent = ravel_pytree(eqx.filter(self, lambda field: field.dtype != bool))[1](packed[1])
        return Waiting(dataclasses.replace(node, keep=packed[0] & 1 > 0), cleared._replace(rows=packed[0] > 1), parent)


class Walk(NamedTuple):
    """The stack's first `height` nodes are waiting. Roots take the lanes that they leave free."""

    forest: Forest
    stack: tuple[UInt8[Array, "stack rows"], Float[Array, "stack numbers"]]
    height: Int[Array, ""]
    next_root: Int[Array, ""]
    steps: Int[Array, ""]
    record: Float[Array, "steps 7"]  # the fields of `Tree`
    largest: Int[Array, ""]  # the most rows in a node of the next step; zero at the end


def run_worklist(
    problem: Problem, degree: int, capacity: int, lanes: int, unit: float, on_steps: Callable[[int], object]
) -> tuple[Forest, Tree]:
    """Walk the trees from Python, and record them with lengths multiplied by `unit`."""
    walk, steps, largest = _begin(problem, capacity, lanes), 0, None
    while largest != 0:
        fewest, size = _copy_size(len(problem.x), largest) if largest else (0, len(problem.x))
        walk, before = _advance(walk, problem, fewest, steps + STRIDE, degree, lanes, size), steps
        largest, steps = map(int, jax.device_get((walk.largest, walk.steps)))
        on_steps(steps - before)
    columns = np.array(walk.record, float)[:steps].T
    columns[5:] *= unit
    return walk.forest, Tree(*columns[:3].astype(int), *columns[3:]).depth_first()


def _copy_size(size: int, largest: int) -> tuple[int, int]:
    """The next smaller size, or zero; and the least that holds a node of `largest` rows."""
    smaller = size // SHRINK if size // SHRINK >= FEWEST_COPIED else 0
    return _copy_size(smaller, largest) if largest <= smaller else (smaller, size)


def run_compiled(problem: Problem, degree: int, capacity: int, lanes: int) -> Forest:
    """The same walk in one stride."""
    return _advance(_begin(problem, capacity, lanes), problem, 0, math.inf, degree, lanes, len(problem.x)).forest


@stage("capacity", "lanes")
def _begin(problem: Problem, capacity: int, lanes: int) -> Walk:
    roots, zero = problem.roots, jnp.zeros((), int)
    skipped = roots.sigmas[roots.guess[min(capacity, len(roots.guess) - 1)]]
    skipped_from, height = jnp.where(roots.count > capacity, skipped, jnp.inf), min(lanes * MAX_DEPTH, capacity) + lanes

    def blank(item: Any, count: int) -> Any:
        return jax.tree.map(lambda one: jnp.zeros((count, *one.shape), one.dtype), item)

    forest = Forest(blank(Leaf.blank(problem.x), capacity), zero, jnp.isinf(skipped_from), skipped_from)
    stack = blank(Waiting.root(problem, 0).packed(), height)
    record = jnp.zeros(((STEPS_PER_LEAF + 1) * capacity + lanes, 7))
    return _sized(Walk(forest, stack, zero, zero, zero, record, zero), problem, lanes)


@stage("degree", "lanes", "size", donate=("walk",))
def _advance(
    walk: Walk, problem: Problem, fewest: ArrayLike, until: ArrayLike, degree: int, lanes: int, size: int
) -> Walk:
    """Step while the nodes have more than `fewest` rows and fit in `size`, `until` so many steps are taken."""

    def fits(walk: Walk) -> Array:
        return (walk.largest > fewest) & (walk.largest <= size) & (walk.steps < until)

    return jax.lax.while_loop(fits, lambda walk: _step_lanes(walk, problem, degree, lanes, size), walk)


def _step_lanes(walk: Walk, problem: Problem, degree: int, lanes: int, size: int) -> Walk:
    """Step the top `lanes` nodes together, each on a copy of `size` rows, and put their children in their place."""
    forest, capacity, lane = walk.forest, len(walk.forest.real), jnp.arange(lanes)
    (waiting, live), number = _next(walk, problem, lanes), walk.steps + lane

    def step(lane: tuple[Waiting, Array]) -> tuple[Array, Array, Leaf, Any]:
        (node, cleared, _), number = lane
        outcome = _step(problem, node, degree, size)
        outcome, cleared = refund(problem.x, problem.weight, problem.tails, node, outcome, cleared)
        children = [Waiting(child, cleared, number).packed() for child in outcome.children]
        return outcome.verdict, outcome.stage, outcome.leaf, jax.tree.map(lambda *both: jnp.stack(both), *children)

    verdict, by, leaf, born = jax.lax.map(step, (waiting, number), batch_size=lanes if lanes > 1 else None)  # by vmap

    # A node that may not be cut becomes a leaf. Every root and waiting node must still find room as one.
    wanted = jnp.select([~live, verdict == Verdict.FILTER, verdict == Verdict.SPLIT], [0, 1, 2], 0)
    open_nodes = forest.count + walk.height + jnp.minimum(problem.roots.count, capacity) - walk.next_root
    room = (open_nodes + lane < capacity) & (jnp.maximum(walk.height, lanes) + lane < len(walk.stack[0]))
    room &= (number < STEPS_PER_LEAF * capacity) & (waiting.node.depth < MAX_DEPTH - 1)
    children, verdict = jnp.where(room, wanted, 0), jnp.where(room | (wanted == 0), verdict, int(Verdict.YES))

    leaves, count = _push(forest.leaves, forest.count, leaf, live & (verdict == Verdict.YES))
    forest = Forest(leaves, count, forest.complete & jnp.all(children == wanted), forest.skipped_from)
    born, taken = jax.tree.map(lambda pairs: pairs.reshape(2 * lanes, -1), born), jnp.minimum(walk.height, lanes)
    stack, height = _push(walk.stack, walk.height - taken, born, (jnp.arange(2) < children[:, None]).ravel())
    entries = waiting.parent, verdict, by, leaf.mass, waiting.node.kept, leaf.sigma, leaf.radius
    record, steps = _push(walk.record, walk.steps, jnp.stack([each.astype(float) for each in entries], axis=1), live)
    next_root = walk.next_root + live.sum() - taken
    return _sized(Walk(forest, stack, height, next_root, steps, record, height), problem, lanes)


def _step(problem: Problem, node: Node, degree: int, size: int) -> Outcome:
    x, weight, _, tails, key = problem
    if size == len(x):
        return main_subroutine(x, weight, node, tails, key, degree)
    (index, rank), used = compact(node.keep, size), jnp.arange(size) < node.keep.sum(dtype=float)
    part, weight = replicate((x[index], weight[index]), x)
    outcome = main_subroutine(part, weight, dataclasses.replace(node, keep=used), tails, key, degree)
    children = tuple(dataclasses.replace(child, keep=node.keep & child.keep[rank]) for child in outcome.children)
    leaf = dataclasses.replace(outcome.leaf, member=jnp.packbits(node.keep))
    return dataclasses.replace(outcome, children=children, leaf=leaf)


def _next(walk: Walk, problem: Problem, lanes: int) -> tuple[Waiting, Bool[Array, " lanes"]]:
    """Each lane's node, from the top of the stack or else a root; and whether it has one."""

    bottom, roots = jnp.maximum(walk.height - lanes, 0), jnp.minimum(problem.roots.count, len(walk.forest.real))
    end = walk.height + roots - walk.next_root

    def at(place: Array) -> Waiting:
        root = Waiting.root(problem, walk.next_root + place - walk.height)
        stacked = place < walk.height
        return root.unpack(
            jax.tree.map(lambda many, one: jnp.where(stacked, many[place], one), walk.stack, root.packed())
        )

    places = bottom + jnp.arange(lanes)
    return jax.vmap(at)(jnp.minimum(places, end - 1)), places < end


def _sized(walk: Walk, problem: Problem, lanes: int) -> Walk:
    """With the size of its next step, which every process reads."""
    waiting, live = _next(walk, problem, lanes)
    largest = jnp.where(live[0], jnp.maximum(waiting.node.keep.sum(1, dtype=float).max(), 1), 0).astype(int)
    return replicate(walk._replace(largest=largest), problem.x)


def _push(stack: Any, height: Array, items: Any, chosen: Bool[Array, " items"]) -> tuple[Any, Array]:
    """With the `chosen` items from place `height` on; and the new height."""
    place = jnp.where(chosen, height + jnp.cumsum(chosen) - 1, np.iinfo(np.int32).max)
    return jax.tree.map(lambda many, new: many.at[place].set(new, mode="drop"), stack, items), height + chosen.sum()
