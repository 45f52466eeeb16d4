"""List-Decode-Gaussian (Theorem 3.1): apply MainSubroutine to subsets of the rows until each is a leaf or refuted.

The open nodes of all the guesses of sigma wait in one queue, and a batch of them is stepped in one vmapped call.
`run_in_python` keeps that queue in Python. A trace cannot, so `run_in_jax` keeps it in arrays of a fixed capacity. Both
take the same steps in the same order.

A waiting node's `keep` is packed, eight rows to a byte.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.stage import stage
from jaxld.decode.tree import Record
from jaxld.multifilter import Leaf, Node, Outcome, Tails, Verdict, main_subroutine
from jaxld.multifilter.spectral import MAX_DEPTH

STEPS_PER_LEAF = 4
STEPS_BEFORE_COPIES = 16  # each size of copy is a program of its own to compile
SMALLEST_COPY = 4096  # rows; a step on fewer is hardly quicker


class Problem(NamedTuple):
    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"]
    tails: Tails
    key: PRNGKeyArray


class Limits(NamedTuple):
    degree: int
    capacity: int  # for open nodes and leaves together
    batch: int

    def allow_cuts(self, nodes: Any, steps: Any) -> Any:
        """Whether there is room for the next batch to split, after so many `steps`."""
        return (nodes + self.batch <= self.capacity) & (steps < STEPS_PER_LEAF * self.capacity)


class Forest(eqx.Module):
    """The first `count` leaves are real. Unless `complete`, some node became a leaf for want of steps or room."""

    leaves: Leaf
    count: Int[Array, ""]
    complete: Bool[Array, ""]

    @property
    def real(self) -> Bool[Array, " capacity"]:
        return jnp.arange(len(self.leaves.mass)) < self.count


class Step(NamedTuple):
    """What became of one node."""

    verdict: Int[Array, ""]
    stage: Int[Array, ""]
    stopped: Bool[Array, ""]  # whether the verdict is YES only because no more cuts were allowed
    leaf: Leaf
    children: Node  # two, stacked
    child_count: Int[Array, ""]


def run_in_python(
    problem: Problem, roots: Node, root_count: ArrayLike, limits: Limits, on_steps: Callable[[int], object]
) -> tuple[Forest, list[Record]]:
    """The leaves, and a record of each step."""
    open_nodes = deque((-1, root) for root in _unstack(roots, root_count))  # each with the step that made it
    leaves, records, complete = [], [], True
    while open_nodes:
        may_cut = limits.allow_cuts(len(leaves) + len(open_nodes), len(records))
        parents, nodes = zip(*(open_nodes.popleft() for _ in range(min(limits.batch, len(open_nodes)))), strict=True)
        size = _copy_size(nodes, len(problem.x), len(records))
        steps = step_batch(problem, _stack(nodes, limits.batch), may_cut, limits.degree, size)
        for parent, node, step in zip(parents, nodes, _unstack(steps, len(nodes)), strict=True):
            if step.verdict == Verdict.YES:
                leaves.append(step.leaf)
            open_nodes.extend((len(records), child) for child in _unstack(step.children, step.child_count))
            leaf, complete = step.leaf, complete and not step.stopped
            records.append(Record(parent, step.verdict, step.stage, leaf.mass, node.kept, leaf.sigma, leaf.radius))
        on_steps(len(nodes))
    stacked = _stack(leaves or [Leaf.blank(problem.x)], limits.capacity)
    return jax.device_put(Forest(stacked, np.int32(len(leaves)), np.bool_(complete))), records  # pyright: ignore


@stage("degree", "size")
def step_batch(problem: Problem, nodes: Node, may_cut: ArrayLike, degree: int, size: int) -> Step:
    """MainSubroutine on each of the stacked `nodes`. One that may not be cut becomes a leaf, with a wider radius."""

    def step(packed: Node) -> Step:
        node = dataclasses.replace(packed, keep=jnp.unpackbits(packed.keep, count=len(problem.x)) > 0)
        outcome = _main_subroutine_on_copy(problem, node, degree, size)
        stopped = (outcome.verdict >= Verdict.FILTER) & ~(may_cut & (node.depth < MAX_DEPTH - 1))
        verdict = jnp.where(stopped, int(Verdict.YES), outcome.verdict)
        children = jax.tree.map(lambda *both: jnp.stack(both), *map(pack, outcome.children))
        child_count = jnp.where(verdict == Verdict.SPLIT, 2, jnp.where(verdict == Verdict.FILTER, 1, 0))
        return Step(verdict, outcome.stage, stopped, outcome.leaf, children, child_count)

    return jax.vmap(step)(nodes)


def _copy_size(nodes: Sequence[Node], rows: int, steps: int) -> int:
    """All the rows; or a power of four fewer, if those hold each of the `nodes` and the tree is worth compiling for."""
    largest = max(np.bitwise_count(node.keep).sum() for node in nodes)
    while steps >= STEPS_BEFORE_COPIES and rows // 4 >= max(largest, SMALLEST_COPY):
        rows //= 4
    return rows


def _main_subroutine_on_copy(problem: Problem, node: Node, degree: int, size: int) -> Outcome:
    """With the node's rows gathered into `size` places. On sixteen groups of 4,000 rows this halves the whole call."""
    x, weight, tails, key = problem
    if size == len(x):
        return main_subroutine(x, weight, node, tails, key, degree)
    index = jnp.nonzero(node.keep, size=size, fill_value=len(x))[0]
    copied = dataclasses.replace(node, keep=index < len(x))
    outcome = main_subroutine(x[index], weight[index], copied, tails, key, degree)

    def among_all_rows(child: Node) -> Node:
        return dataclasses.replace(child, keep=node.keep.at[index].set(child.keep, mode="drop"))

    leaf = dataclasses.replace(outcome.leaf, member=jnp.packbits(node.keep))
    return dataclasses.replace(outcome, children=tuple(map(among_all_rows, outcome.children)), leaf=leaf)


def pack(node: Node) -> Node:
    return dataclasses.replace(node, keep=jnp.packbits(node.keep))


def _stack(items: Sequence[Any], length: int) -> Any:
    """Padded to `length` with copies of the last."""
    return jax.tree.map(lambda *fields: np.stack(fields + fields[-1:] * (length - len(fields))), *items)


def _unstack(stacked: Any, count: Any) -> list[Any]:
    """The first `count` items, as NumPy arrays."""
    fields, structure = jax.tree.flatten(jax.device_get(stacked))
    return [structure.unflatten([field[i] for field in fields]) for i in range(count)]


class _Frontier(NamedTuple):
    """Nodes are numbered as they arrive. Node i is in slot i modulo the capacity, and is open if `head <= i < tail`."""

    nodes: Node
    head: Int[Array, ""]
    tail: Int[Array, ""]
    forest: Forest


@stage("limits")
def run_in_jax(problem: Problem, roots: Node, root_count: Int[Array, ""], limits: Limits) -> Forest:
    """The same leaves as `run_in_python`'s."""

    def advance(frontier: _Frontier) -> _Frontier:
        nodes, head, tail, forest = frontier
        numbers = head + jnp.arange(limits.batch)
        is_open, slots = numbers < tail, jnp.minimum(numbers, tail - 1) % limits.capacity
        may_cut = limits.allow_cuts(forest.count + tail - head, head)
        batch = jax.tree.map(lambda field: field[slots], nodes)
        steps = step_batch(problem, batch, may_cut, limits.degree, len(problem.x))

        leaves, count = _append(forest.leaves, forest.count, steps.leaf, is_open & (steps.verdict == Verdict.YES))
        children = jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:]), steps.children)
        exists = is_open[:, None] & (jnp.arange(2) < steps.child_count[:, None])
        nodes, tail = _append(nodes, tail, children, exists.ravel())
        complete = forest.complete & ~steps.stopped.any()
        return _Frontier(nodes, head + is_open.sum(), tail, Forest(leaves, count, complete))

    zero = jnp.zeros((), int)
    blank = jax.tree.map(lambda field: jnp.zeros((limits.capacity, *field.shape), field.dtype), Leaf.blank(problem.x))
    start = _Frontier(roots, zero, root_count, Forest(blank, zero, jnp.asarray(True)))
    return jax.lax.while_loop(lambda frontier: frontier.head < frontier.tail, advance, start).forest


def _append(ring: Any, end: Int[Array, ""], items: Any, chosen: Bool[Array, " items"]) -> tuple[Any, Int[Array, ""]]:
    """`ring` with the `chosen` items from place `end` on, and the new end."""
    capacity = len(jax.tree.leaves(ring)[0])
    slots = jnp.where(chosen, (end + jnp.cumsum(chosen) - 1) % capacity, capacity)
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), ring, items), end + chosen.sum()
