"""List-Decode-Gaussian's loop, twice over one step: a Python worklist, and a compiled loop of fixed capacity."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld.decode.naive import Roots
from jaxld.decode.tree import Tree
from jaxld.multifilter import Leaf, Node, Outcome, Tails, Verdict, main_subroutine
from jaxld.multifilter.spectral import MAX_DEPTH

Item = TypeVar("Item", Leaf, Node)
_STEPS_PER_LEAF = 4
_SHRINK = 8  # the worklist copies a node out once it has this many times fewer rows than its array


class Forest(eqx.Module):
    """The first `count` leaves are real. Unless `complete`, some node became a leaf for want of steps or room."""

    leaves: Leaf
    count: Int[Array, ""]
    complete: Bool[Array, ""]
    skipped_from: Float[Array, ""]  # the least sigma of a root that found no room at all; else infinite

    @property
    def real(self) -> Bool[Array, " capacity"]:
        return jnp.arange(len(self.leaves.mass)) < self.count


def _within_limits(steps: Array | int, open_nodes: Array | int, depth: Array | int, capacity: int) -> Array | bool:
    """Whether a node may still be cut, given how many nodes are leaves or waiting, itself included."""
    return (steps < _STEPS_PER_LEAF * capacity) & (open_nodes < capacity) & (depth < MAX_DEPTH - 1)


@jax.jit(static_argnames="capacity")
def _admit(roots: Roots, capacity: int) -> tuple[Int[Array, ""], Float[Array, ""]]:
    skipped = roots.sigmas[roots.guess[jnp.minimum(capacity, len(roots.guess) - 1)]]
    return jnp.minimum(roots.count, capacity), jnp.where(roots.count > capacity, skipped, jnp.inf)


@stage("degree", "capacity")
def run_compiled(
    x: Array, weight: Array, roots: Roots, tails: Tails, key: PRNGKeyArray, *, degree: int, capacity: int
) -> Forest:
    """Walk the tree depth first inside one `lax.while_loop`."""
    root_count, skipped_from = _admit(roots, capacity)

    class Walk(NamedTuple):
        forest: Forest
        stack: Node
        height: Array
        next_root: Array
        steps: Array

    def put(stacked: Item, place: Array, item: Item) -> Item:
        return jax.tree.map(lambda many, one: many.at[place].set(one), stacked, item)

    def advance(walk: Walk) -> Walk:
        fresh, forest = walk.height == 0, walk.forest
        height, next_root = jnp.maximum(walk.height - 1, 0), walk.next_root + fresh
        root = roots.node(walk.next_root, tails, x.shape[1])
        node = jax.tree.map(lambda root, stack: jnp.where(fresh, root, stack[height]), root, walk.stack)
        outcome = main_subroutine(x, weight, node, tails, jax.random.fold_in(key, walk.steps), degree)

        wanted = (outcome.verdict == Verdict.FILTER) + 2 * (outcome.verdict == Verdict.SPLIT)
        open_nodes = forest.count + height + 1 + root_count - next_root
        children = jnp.where(_within_limits(walk.steps, open_nodes, node.depth, capacity), wanted, 0)
        is_leaf = (children == 0) & (outcome.verdict != Verdict.NO)
        leaves = put(forest.leaves, forest.count, outcome.leaf)
        forest = Forest(leaves, forest.count + is_leaf, forest.complete & (children == wanted), skipped_from)
        stack = put(put(walk.stack, height, outcome.children[0]), height + 1, outcome.children[1])
        return Walk(forest, stack, height + children, next_root, walk.steps + 1)

    def blank(item: Item, count: int) -> Item:
        return jax.tree.map(lambda one: jnp.zeros((count, *one.shape), one.dtype), item)

    root, zero = roots.node(0, tails, x.shape[1]), jnp.zeros((), int)
    leaf = Leaf.blank(x)
    forest = Forest(blank(leaf, capacity), zero, jnp.isinf(skipped_from), skipped_from)
    start = Walk(forest, blank(root, min(MAX_DEPTH, capacity) + 1), zero, zero, zero)
    return jax.lax.while_loop(lambda walk: (walk.height > 0) | (walk.next_root < root_count), advance, start).forest


class _Task(NamedTuple):
    node: Node
    x: Array
    weight: Array
    places: np.ndarray  # where the rows of `x` are in the sample
    parent: int


@jax.jit(static_argnames="dim")
def _root(roots: Roots, i: int, tails: Tails, dim: int) -> Node:
    return replicate(roots.node(i, tails, dim), roots.islands)


@jax.jit(static_argnames="size")
def _gather(x: Array, weight: Array, node: Node, size: int) -> tuple[Node, Array, Array, Array]:
    index = jnp.nonzero(node.keep, size=size)[0]
    node = dataclasses.replace(node, keep=jnp.arange(size) < node.keep.sum())
    return replicate((node, x[index], weight[index], index), x)


def _shrunk(task: _Task) -> _Task:
    size = len(task.places) // _SHRINK
    if size < 4096 or np.count_nonzero(task.node.keep) > size:
        return task
    node, x, weight, index = _gather(task.x, task.weight, task.node, size)
    return _shrunk(_Task(node, x, weight, task.places[np.asarray(index)], task.parent))


def run_worklist(
    x: Array,
    weight: Array,
    roots: Roots,
    tails: Tails,
    key: PRNGKeyArray,
    *,
    degree: int,
    capacity: int,
    unit: float = 1.0,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[Forest, Tree]:
    """Walk the tree depth first from Python, and record it with lengths multiplied by `unit`."""
    root_count, skipped_from = jax.device_get(_admit(roots, capacity))
    complete, leaves, records, everywhere = bool(np.isinf(skipped_from)), [], [], np.arange(len(x))
    for i in range(root_count):
        stack = [_Task(_root(roots, i, tails, x.shape[1]), x, weight, everywhere, -1)]
        while stack:
            task, steps = _shrunk(stack.pop()), len(records)
            outcome: Outcome = main_subroutine(
                task.x, task.weight, task.node, tails, jax.random.fold_in(key, steps), degree
            )
            verdict, stage, leaf, kept, depth = jax.device_get(
                (outcome.verdict, outcome.stage, outcome.leaf, task.node.kept, task.node.depth)
            )
            open_nodes = len(leaves) + len(stack) + root_count - i
            if verdict >= Verdict.FILTER and not _within_limits(steps, open_nodes, depth, capacity):
                verdict, complete = Verdict.YES, False
            if verdict == Verdict.YES:
                member = np.zeros(len(x), bool)
                member[task.places[np.unpackbits(leaf.member, count=len(task.places)) > 0]] = True
                leaves.append(dataclasses.replace(leaf, member=np.packbits(member)))
            children = outcome.children[: (verdict == Verdict.FILTER) + 2 * (verdict == Verdict.SPLIT)]
            stack += [task._replace(node=child, parent=steps) for child in children]
            records.append((task.parent, verdict, stage, leaf.mass, kept, leaf.sigma * unit, leaf.radius * unit))
            on_step()

    def padded(blank: np.ndarray, *items: np.ndarray) -> np.ndarray:
        stacked = np.zeros((capacity, *blank.shape), blank.dtype)
        stacked[: len(items)] = np.reshape(items, (-1, *blank.shape))
        return stacked

    forest = Forest(
        jax.tree.map(padded, Leaf.blank(x), *leaves), jnp.asarray(len(leaves)), jnp.asarray(complete), skipped_from
    )
    columns = np.array(records, float).reshape(-1, 7).T
    return forest, Tree(*columns[:3].astype(int), *columns[3:])
