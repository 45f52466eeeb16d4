"""List-Decode-Gaussian's loop: one pure step over a stack of subsets, run by a Python worklist or a compiled loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld.decode.naive import Roots
from jaxld.decode.refund import Cleared, refund
from jaxld.decode.tree import Tree
from jaxld.multifilter import Leaf, Node, Outcome, Tails, Verdict, main_subroutine
from jaxld.multifilter.spectral import MAX_DEPTH

STEPS_PER_LEAF = 4
SHRINK = 8  # the worklist copies nodes out once they have this many times fewer rows than their array
FEWEST_COPIED = 4096  # rows; a step on fewer saves less than its compilation costs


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


class Walk(NamedTuple):
    """The stack's first `height` nodes are waiting. Roots join it as lanes fall free."""

    forest: Forest
    stack: Node
    parents: Int[Array, " stack"]
    cleared: Cleared
    height: Int[Array, ""]
    next_root: Int[Array, ""]
    steps: Int[Array, ""]
    record: Float[Array, "steps 7"]  # the fields of `Tree`
    largest: Int[Array, ""]  # the most rows in a node of the next step; zero at the end


def run_worklist(
    problem: Problem, degree: int, capacity: int, lanes: int, unit: float, on_steps: Callable[[int], object]
) -> tuple[Forest, Tree]:
    """Walk the trees from Python, and record them with lengths multiplied by `unit`."""
    walk, steps = _start(problem, capacity, lanes), 0
    largest = int(walk.largest)
    while largest:
        size = len(problem.x)
        while size // SHRINK >= max(largest, FEWEST_COPIED):
            size //= SHRINK
        walk, before = _advance(walk, problem, degree, lanes, size), steps
        largest, steps = map(int, jax.device_get((walk.largest, walk.steps)))
        on_steps(steps - before)
    columns = np.array(walk.record, float)[:steps].T
    columns[5:] *= unit
    return walk.forest, Tree(*columns[:3].astype(int), *columns[3:]).depth_first()


@stage("degree", "capacity", "lanes")
def run_compiled(problem: Problem, degree: int, capacity: int, lanes: int) -> Forest:
    """The same walk inside one `lax.while_loop`."""

    def advance(walk: Walk) -> Walk:
        return _advance(walk, problem, degree, lanes, len(problem.x))

    return jax.lax.while_loop(lambda walk: walk.largest > 0, advance, _start(problem, capacity, lanes)).forest


@stage("capacity", "lanes")
def _start(problem: Problem, capacity: int, lanes: int) -> Walk:
    roots, zero = problem.roots, jnp.zeros((), int)
    skipped = roots.sigmas[roots.guess[min(capacity, len(roots.guess) - 1)]]
    skipped_from, height = jnp.where(roots.count > capacity, skipped, jnp.inf), min(lanes * MAX_DEPTH, capacity) + lanes

    def blank(item: Any, count: int) -> Any:
        return jax.tree.map(lambda one: jnp.zeros((count, *one.shape), one.dtype), item)

    forest = Forest(blank(Leaf.blank(problem.x), capacity), zero, jnp.isinf(skipped_from), skipped_from)
    stack = blank(roots.node(0, problem.tails, problem.x.shape[1]), height)
    cleared = Cleared.nothing(stack.keep)
    record = jnp.zeros(((STEPS_PER_LEAF + 1) * capacity + lanes, 7))
    return _refilled(
        Walk(forest, stack, jnp.zeros(height, int), cleared, zero, zero, zero, record, zero), problem, lanes
    )


@stage("degree", "lanes", "size", donate=("walk",))
def _advance(walk: Walk, problem: Problem, degree: int, lanes: int, size: int) -> Walk:
    """Step the top `lanes` nodes together, each on a copy of `size` rows, and put their children in their place."""
    forest, capacity, lane = walk.forest, len(walk.forest.real), jnp.arange(lanes)
    bottom = jnp.maximum(walk.height - lanes, 0)
    place, live = jnp.minimum(bottom + lane, walk.height - 1), bottom + lane < walk.height
    (nodes, cleared), number = jax.tree.map(lambda field: field[place], (walk.stack, walk.cleared)), walk.steps + lane

    def step(lane: tuple[Node, Cleared, Array]) -> tuple[Outcome, Cleared]:
        outcome = _step(problem, lane[0], jax.random.fold_in(problem.key, lane[2]), degree, size)
        return refund(problem.x, problem.weight, problem.tails, lane[0], outcome, lane[1])

    outcome, cleared = jax.lax.map(step, (nodes, cleared, number), batch_size=lanes if lanes > 1 else None)  # by vmap

    # A node that may not be cut becomes a leaf. Every root and waiting node must still find room as one.
    wanted = jnp.select([~live, outcome.verdict == Verdict.FILTER, outcome.verdict == Verdict.SPLIT], [0, 1, 2], 0)
    open_nodes = forest.count + walk.height + jnp.minimum(problem.roots.count, capacity) - walk.next_root
    room = (open_nodes + lane < capacity) & (walk.height + lane < len(walk.parents))
    children = jnp.where(room & (number < STEPS_PER_LEAF * capacity) & (nodes.depth < MAX_DEPTH - 1), wanted, 0)
    verdict = jnp.where(children < wanted, int(Verdict.YES), outcome.verdict)

    is_leaf, leaf = live & (verdict == Verdict.YES), outcome.leaf
    leaves, count = _push(forest.leaves, forest.count, leaf, is_leaf)
    forest = Forest(leaves, count, forest.complete & jnp.all(children == wanted), forest.skipped_from)
    pairs = jax.tree.map(lambda *both: jnp.concatenate(both), *((child, number, cleared) for child in outcome.children))
    born = jnp.concatenate([children > 0, children > 1])
    (stack, parents, cleared), height = _push((walk.stack, walk.parents, walk.cleared), bottom, pairs, born)
    entries = walk.parents[place], verdict, outcome.stage, leaf.mass, nodes.kept, leaf.sigma, leaf.radius
    record, steps = _push(walk.record, walk.steps, jnp.stack([each.astype(float) for each in entries], axis=1), live)
    return _refilled(
        Walk(forest, stack, parents, cleared, height, walk.next_root, steps, record, height), problem, lanes
    )


def _step(problem: Problem, node: Node, key: PRNGKeyArray, degree: int, size: int) -> Outcome:
    x, weight, _, tails, _ = problem
    if size == len(x):
        return main_subroutine(x, weight, node, tails, key, degree)
    index, used = jnp.nonzero(node.keep, size=size)[0], jnp.arange(size) < node.keep.sum()
    part, weight = replicate((x[index], weight[index]), x)
    outcome = main_subroutine(part, weight, dataclasses.replace(node, keep=used), tails, key, degree)

    def in_place(keep: Array) -> Array:
        return jnp.zeros(len(x), bool).at[index].max(keep)

    children = tuple(dataclasses.replace(child, keep=in_place(child.keep)) for child in outcome.children)
    leaf = dataclasses.replace(outcome.leaf, member=jnp.packbits(node.keep))
    return dataclasses.replace(outcome, children=children, leaf=leaf)


def _refilled(walk: Walk, problem: Problem, lanes: int) -> Walk:
    """With a root for each lane that the stack would leave empty. Every process reads the result."""
    lane, count = jnp.arange(lanes), jnp.minimum(problem.roots.count, len(walk.forest.real))
    roots = jax.vmap(lambda i: problem.roots.node(i, problem.tails, problem.x.shape[1]))(walk.next_root + lane)
    joining = (walk.height + lane < lanes) & (walk.next_root + lane < count)
    fresh = roots, jnp.full(lanes, -1), Cleared.nothing(roots.keep)
    (stack, parents, cleared), height = _push((walk.stack, walk.parents, walk.cleared), walk.height, fresh, joining)
    rows = stack.keep[jnp.maximum(height - 1 - lane, 0)].sum(1, dtype=int).max()
    walk = walk._replace(stack=stack, parents=parents, cleared=cleared, height=height)
    walk = walk._replace(next_root=walk.next_root + joining.sum())
    return replicate(walk._replace(largest=jnp.where(height > 0, jnp.maximum(rows, 1), 0)), problem.x)


def _push(stack: Any, height: Array, items: Any, chosen: Bool[Array, " items"]) -> tuple[Any, Array]:
    """With the `chosen` items from place `height` on; and the new height."""
    place = jnp.where(chosen, height + jnp.cumsum(chosen) - 1, np.iinfo(np.int32).max)
    return jax.tree.map(lambda many, new: many.at[place].set(new, mode="drop"), stack, items), height + chosen.sum()
