"""A dishonest majority: list-decode the workers into a few honest-sized sets, and let a trusted score choose."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import divide, dot, root, top_component
from jaxld.workers.copies import novelty, squared_gaps

POWER_STEPS = 12
GROWTH = 3  # times the length of the gradients that last won; so a worker who has earned trust cannot cash it in
PATIENCE = 0.99  # of the running gains: one step's score cannot tell an honest gradient from its reverse
OUTDONE = 2  # times the sets' gain, from which a block of copies is believed


class Record(NamedTuple):
    votes: Float[Array, " workers"]  # how often each has lately been in the winning set
    length: Float[Array, ""]  # of the gradients that last won; zero if unknown
    gains: Float[Array, "2"]  # in score, of the best set and of the best block of copies


def decode_workers(
    gram: Float[Array, "workers workers"],
    usable: Bool[Array, " workers"],
    history: Float[Array, "workers workers"],
    record: Record,
    honest: Int[Array, ""],
    count: int,
    memory: float,
    scores_of: Callable[[Float[Array, "k workers"]], Float[Array, " k"]],
    key: PRNGKeyArray,
) -> tuple[Float[Array, " workers"], Float[Array, "workers workers"], Record]:
    """The weights, and the new history and record."""
    workers, lengths, gaps = len(gram), root(jnp.diag(gram)), squared_gaps(gram / 4)
    gaps = divide(gaps, gaps.max())
    both_present = usable[:, None] & usable[None]
    relative_gaps = divide(gaps, jnp.mean(gaps, where=both_present))
    # A pair with an absent worker counts as an average pair, so that absence makes no two workers look alike.
    history = memory * history + (1 - memory) * jnp.where(both_present, relative_gaps, 1 - jnp.eye(workers))
    worth = novelty(history, usable, honest)

    # Probes stand so close in order of length that one is no longer or shorter than an honest gradient.
    axis_key, key = jax.random.split(key)
    places = (jnp.arange(count, dtype=float) + jax.random.uniform(key)) * usable.sum(dtype=float) / count
    by_length = jnp.argsort(jnp.where(usable, lengths, jnp.inf))
    probes = by_length[places.astype(int)]

    def first(rank: Array) -> Array:
        order = jnp.argsort(rank)
        return (
            jnp.zeros(workers)
            .at[order]
            .set(jnp.clip(honest - jnp.cumsum(worth[order]) + worth[order], 0, worth[order]))
        )

    # Like honest workers are nearest to one of their own. Unlike ones are rather the farthest from a clique.
    # Junk that is spread as they are, but shifted, lies at one end of the top principal axis.
    along = top_component(-history, divide(worth, worth.sum()), jax.random.normal(axis_key, (workers,)), POWER_STEPS)
    ranks = jnp.concatenate([jnp.stack([-record.votes, along, -along]), history[probes], -history[probes]])
    sets = jax.vmap(first)(ranks)
    # Those who are absent may be the dishonest ones, and everyone present is then the best set.
    sets = jnp.concatenate([sets, jnp.where(usable.all(), sets[0], worth)[None]])
    copies = jnp.where((gaps[probes] == 0) & usable[None], 1.0, 0)
    members = jnp.concatenate([sets, copies])
    honest_length = lengths[by_length[honest - 1]]  # some honest gradient is at least this long
    cap = jnp.where(record.length > 0, jnp.maximum(GROWTH * record.length, honest_length), jnp.inf)
    weights = divide(members, members.sum(1, keepdims=True)) * jnp.where(lengths > cap, divide(cap, lengths), 1)[None]
    scores = jnp.nan_to_num(scores_of(jnp.pad(weights, ((0, 1), (0, 0)))), nan=jnp.inf)

    # Honest workers may be exact copies too, but one witness must do far better than a set of many.
    is_set, enough = jnp.arange(len(members)) < len(sets), members.sum(1) >= honest
    kinds = jnp.where(jnp.stack([is_set, ~is_set & enough]), scores[None, :-1], jnp.inf)
    gains = PATIENCE * record.gains + jnp.nan_to_num(scores[-1] - kinds.min(1), nan=0, posinf=0, neginf=0)
    believed = (kinds[1].min() < kinds[0].min()) & (gains[1] > OUTDONE * jnp.maximum(gains[0], 0))
    winner = jnp.argmin(kinds[believed.astype(int)])
    votes = memory * record.votes + (1 - memory) * jnp.minimum(divide(members[winner], worth), 1)
    length = jnp.maximum(dot(weights[winner], lengths), record.length / GROWTH)  # one tiny step must not stall the next
    return weights[winner], history, Record(votes, length, gains)
