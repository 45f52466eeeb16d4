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
    examples after a step along it. A worker who sends NaN or infinity gets no weight.

    Args:
        bad_share: an upper bound on the share of dishonest workers, at least 0 and below 1.
        key: a JAX random key.
        workers: their number, at most 4,096. If left out, the state takes its shape at the first update, which
            `lax.scan` does not allow.
        memory: how much of its record of each worker it keeps at each step. Give 0 if the workers change places.
    """
    bad_share, memory = arguments.check_fraction("bad_share", bad_share), arguments.check_fraction("memory", memory)
    workers, kind = arguments.optional_count("workers", workers), jax.random.key_impl(key)

    def blank(count: int, words: Array) -> AggregateState:
        if count > MOST_WORKERS:
            raise ValueError(f"robust_aggregate takes at most {MOST_WORKERS:,} workers, not {count:,}.")
        record = Record(jnp.zeros(count), jnp.zeros(()), jnp.zeros(2))
        return AggregateState(jnp.zeros(count), jnp.zeros((count, count)), record, words)

    def init(params: PyTree) -> AggregateState:
        return blank(workers or 0, jnp.array(jax.random.key_data(key)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, score: Callable[[PyTree], Array] | None = None, **_: Any
    ) -> tuple[PyTree, AggregateState]:
        count = _count_workers(updates, params, len(state.weights))
        if bad_share >= 0.5 and score is None:
            raise ValueError(
                "With a bad_share of 0.5 or more, the gradients cannot show who is honest. Pass score= to update: "
                "a function of one candidate gradient, such as the loss on trusted examples after a step along it."
            )
        state = state if len(state.weights) else blank(count, state.key)
        honest = max(count - math.floor(bad_share * count + 1e-6), 1)
        return _aggregate(updates, state, honest, memory, score if bad_share >= 0.5 else None, kind)

    return optax.GradientTransformationExtraArgs(init, update)


def _count_workers(updates: PyTree, params: PyTree, known: int) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(updates)]
    counts, own = {shape[:1] for shape in shapes}, [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    if len(counts) != 1 or counts & {(), (0,)} or own == shapes:
        raise ValueError(
            f"updates needs a gradient from each worker, along a common leading axis; got shapes {shapes}."
        )
    if known not in (0, count := shapes[0][0]):
        raise ValueError(f"updates has {count} workers, but the state has {known}. Send NaN for one who is absent.")
    return count


@on_any_mesh
def _aggregate(
    gradients: PyTree, state: AggregateState, honest: int, memory: float, score: Callable[..., Array] | None, kind: Any
) -> tuple[PyTree, AggregateState]:
    key, next_key = jax.random.split(jax.random.wrap_key_data(state.key, impl=kind))
    gram = gram_matrix(jax.lax.stop_gradient(gradients))
    usable = jnp.isfinite(jnp.diag(gram))
    gram, record = jnp.where(usable[:, None] & usable[None], gram, 0), state.record

    if score is None:
        weights, history = filter_workers(gram, usable, state.history, honest, memory, key)
    else:

        def scores_of(weights: Float[Array, "k workers"]) -> Float[Array, " k"]:
            batches = math.ceil(len(weights) / max(len(gram) // WORKERS_PER_CANDIDATE, 1))
            padded = jnp.pad(weights, ((0, -len(weights) % batches), (0, 0))).reshape(batches, -1, len(gram))
            scores = jax.lax.map(lambda some: jax.vmap(score)(weighted_sums(some, usable, gradients)), padded)
            return jax.lax.stop_gradient(scores.reshape(-1)[: len(weights)].astype(float))

        weights, history, record = decode_workers(gram, usable, state.history, record, honest, memory, scores_of, key)
    update = jax.tree.map(lambda leaf: leaf[0], weighted_sums(weights[None], usable, gradients))
    return update, AggregateState(weights, history, record, jax.random.key_data(next_key))
