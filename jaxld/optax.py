"""Training with dishonest workers, as an optax transformation. Needs the `optax` extra."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt32

from jaxld._core import arguments
from jaxld._core.sharding import on_any_mesh
from jaxld.workers.majority import Record, decode_workers
from jaxld.workers.minority import filter_workers
from jaxld.workers.products import gram_matrix, weighted_sums

__all__ = ["AggregateState", "robust_aggregate"]

MOST_WORKERS = 4096  # the state holds a number for each pair
WORKERS_PER_CANDIDATE = 8  # candidates are scored so few at a time that they need little memory beside the gradients
LeafShapes = tuple[tuple[int, ...], ...]


class AggregateState(NamedTuple):
    """The state of `robust_aggregate`.

    Attributes:
        weights: the last update was the sum of the workers' gradients times these.
        history, record: what it remembers of each pair of workers, and of the sets that won.
        key: the random key's raw data, which any checkpointer can save.
    """

    weights: Float[Array, " workers"]
    history: Float[Array, "workers workers"]
    record: Record
    key: UInt32[Array, " words"]


def robust_aggregate(
    bad_share: float, *, key: PRNGKeyArray, workers: int | None = None, memory: float = 0.9
) -> optax.GradientTransformationExtraArgs:
    """One gradient from those of many workers, of whom some may send anything. Put it first in `optax.chain`.

    `update` takes a pytree whose leaves have a leading axis of workers. From a `bad_share` of 0.5 up it also needs
    `score=`, a function of one candidate gradient that is lower for a better one, such as the loss on a few trusted
    examples after a step along it. A worker who sends NaN or infinity is absent, and gets no weight.

    Args:
        bad_share: an upper bound on the share of dishonest workers among those present at a step, at least 0 and
            below 1.
        key: a JAX random key.
        workers: their number, at most 4,096. If left out, the state takes its shape at the first update, which
            `lax.scan` does not allow.
        memory: how much of its record of each worker it keeps at each step. Give 0 if the workers change places.
    """
    bad_share, memory = arguments.check_fraction("bad_share", bad_share), arguments.check_fraction("memory", memory)
    workers, kind = arguments.optional_count("workers", workers), jax.random.key_impl(key)
    # Kept here and not in the state, whose structure must stay that of existing checkpoints.
    initialised_shapes: set[LeafShapes] = set()

    def blank(count: int, words: Array) -> AggregateState:
        if count > MOST_WORKERS:
            raise ValueError(f"robust_aggregate takes at most {MOST_WORKERS:,} workers, not {count:,}.")
        record = Record(jnp.zeros(count), jnp.zeros(()), jnp.zeros(2))
        return AggregateState(jnp.zeros(count), jnp.zeros((count, count)), record, words)

    def init(params: PyTree) -> AggregateState:
        initialised_shapes.add(_leaf_shapes(params))
        return blank(workers or 0, jnp.array(jax.random.key_data(key)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, score: Callable[[PyTree], Array] | None = None, **_: Any
    ) -> tuple[PyTree, AggregateState]:
        parameter_shapes = initialised_shapes if params is None else {_leaf_shapes(params)}
        count = _count_workers(_leaf_shapes(updates), parameter_shapes, len(state.weights))
        if bad_share >= 0.5 and score is None:
            raise ValueError(
                "With a bad_share of 0.5 or more, the gradients cannot show who is honest. Pass score= to update: "
                "a function of one candidate gradient, such as the loss on trusted examples after a step along it."
            )
        state = state if len(state.weights) else blank(count, state.key)
        return _aggregate(updates, state, bad_share, memory, score if bad_share >= 0.5 else None, kind)

    return optax.GradientTransformationExtraArgs(init, update)


def _leaf_shapes(tree: PyTree) -> LeafShapes:
    return tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(tree))


def _count_workers(shapes: LeafShapes, parameter_shapes: set[LeafShapes], known: int) -> int:
    counts = {shape[:1] for shape in shapes}
    one_worker = tuple(shape[1:] for shape in shapes)
    lacks_worker_axis = shapes in parameter_shapes and one_worker not in parameter_shapes
    if len(counts) != 1 or counts & {(), (0,)} or lacks_worker_axis:
        raise ValueError(
            f"updates needs a gradient from each worker, along a common leading axis; got shapes {list(shapes)}."
        )
    if known not in (0, count := shapes[0][0]):
        raise ValueError(f"updates has {count} workers, but the state has {known}. Send NaN for one who is absent.")
    return count


@on_any_mesh
def _aggregate(
    gradients: PyTree,
    state: AggregateState,
    bad_share: float,
    memory: float,
    score: Callable[..., Array] | None,
    kind: Any,
) -> tuple[PyTree, AggregateState]:
    key, next_key = jax.random.split(jax.random.wrap_key_data(state.key, impl=kind))
    gram = gram_matrix(jax.lax.stop_gradient(gradients))
    usable = jnp.isfinite(jnp.diag(gram))
    gram, record = jnp.where(usable[:, None] & usable[None], gram, 0), state.record
    present = usable.sum()
    # To the nearest worker, so that one of three may be given as 0.33. Without a score, a majority must be honest.
    honest = present - jnp.round(bad_share * present).astype(int)
    honest = jnp.maximum(honest, present // 2 + 1 if score is None else 1)

    if score is None:
        weights, history = filter_workers(gram, usable, state.history, honest, memory)
    else:

        def scores_of(weights: Float[Array, "k workers"]) -> Float[Array, " k"]:
            batches = math.ceil(len(weights) / max(len(gram) // WORKERS_PER_CANDIDATE, 1))
            padded = jnp.pad(weights, ((0, -len(weights) % batches), (0, 0))).reshape(batches, -1, len(gram))
            scores = jax.lax.map(lambda some: jax.vmap(score)(weighted_sums(some, usable, gradients)), padded)
            return jax.lax.stop_gradient(scores.reshape(-1)[: len(weights)].astype(float))

        probes = min(math.ceil(1 / (1 - bad_share) - 1e-6) + 1, len(gram))
        weights, history, record = decode_workers(
            gram, usable, state.history, record, honest, probes, memory, scores_of, key
        )
    update = jax.tree.map(lambda leaf: leaf[0], weighted_sums(weights[None], usable, gradients))
    return update, AggregateState(weights, history, record, jax.random.key_data(next_key))
