"""Weights for workers of whom a majority may be dishonest.

The gradients alone cannot show who is honest. So this lists a few sets of workers, each as large as the honest set, and
the caller's trusted score chooses among their means. Sets are formed from the workers' squared distances, averaged over
the recent steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import dot, safe_divide, safe_sqrt, subspace_iteration
from jaxld.workers.copies import discount_copies, squared_gaps

POWER_STEPS = 12
GROWTH = 3  # gradients are clipped at so many times the length of those last chosen, so that none can do sudden harm
GAIN_DECAY = 0.99  # gains are averaged over many steps: one score cannot tell an honest gradient from its reverse
COPIES_ADVANTAGE = 2  # a block of copies is chosen only if such blocks have gained so many times what the sets have


class Record(NamedTuple):
    votes: Float[Array, " workers"]  # how often each has lately been in the chosen set
    length: Float[Array, ""]  # of the gradients that were last chosen; zero if unknown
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
    """The weights, and the new history and record. Sets are formed around `count` of the workers, the probes."""
    lengths, gaps = safe_sqrt(jnp.diag(gram)), squared_gaps(gram / 4)
    gaps = safe_divide(gaps, gaps.max())
    both_present = usable[:, None] & usable[None]
    relative_gaps = safe_divide(gaps, jnp.mean(gaps, where=both_present))
    # A pair with an absent worker counts as an average pair, so that absence makes no two workers look alike.
    history = memory * history + (1 - memory) * jnp.where(both_present, relative_gaps, 1 - jnp.eye(len(gram)))
    discounted = discount_copies(history, usable, honest)

    # Probes are evenly spaced in order of length, so closely that one lies within the honest gradients' range.
    axis_key, key = jax.random.split(key)
    places = (jnp.arange(count, dtype=float) + jax.random.uniform(key)) * usable.sum(dtype=float) / count
    by_length = jnp.argsort(jnp.where(usable, lengths, jnp.inf))
    probes = by_length[places.astype(int)]
    sets = _candidate_sets(history, discounted, usable, record.votes, probes, honest, axis_key)
    blocks = jnp.where((gaps[probes] == 0) & usable[None], 1.0, 0)  # of each probe's exact copies
    members = jnp.concatenate([sets, blocks])

    honest_length = lengths[by_length[honest - 1]]  # some honest gradient is at least this long
    longest = jnp.where(record.length > 0, jnp.maximum(GROWTH * record.length, honest_length), jnp.inf)
    clip = jnp.where(lengths > longest, safe_divide(longest, lengths), 1)
    weights = safe_divide(members, members.sum(1, keepdims=True)) * clip[None]
    scores = jnp.nan_to_num(scores_of(jnp.pad(weights, ((0, 1), (0, 0)))), nan=jnp.inf)
    scores, without_a_step = scores[:-1], scores[-1]

    # Honest workers may be exact copies too. But a block is only one gradient, and so must score far better than a set.
    is_set = jnp.arange(len(members)) < len(sets)
    set_scores = jnp.where(is_set, scores, jnp.inf)
    block_scores = jnp.where(~is_set & (members.sum(1) >= honest), scores, jnp.inf)
    gains = without_a_step - jnp.stack([set_scores.min(), block_scores.min()])
    gains = GAIN_DECAY * record.gains + jnp.nan_to_num(gains, nan=0, posinf=0, neginf=0)
    takes_block = (block_scores.min() < set_scores.min()) & (gains[1] > COPIES_ADVANTAGE * jnp.maximum(gains[0], 0))
    chosen = jnp.argmin(jnp.where(takes_block, block_scores, set_scores))

    votes = memory * record.votes + (1 - memory) * jnp.minimum(safe_divide(members[chosen], discounted), 1)
    length = jnp.maximum(dot(weights[chosen], lengths), record.length / GROWTH)  # one tiny step must not stall the next
    return weights[chosen], history, Record(votes, length, gains)


def _candidate_sets(
    history: Float[Array, "workers workers"],
    weight: Float[Array, " workers"],
    usable: Bool[Array, " workers"],
    votes: Float[Array, " workers"],
    probes: Int[Array, " probes"],
    honest: Int[Array, ""],
    key: PRNGKeyArray,
) -> Float[Array, "sets workers"]:
    """Each set ranks the workers, and takes the first of them up to the honest workers' weight."""

    def take_first(rank: Float[Array, " workers"]) -> Float[Array, " workers"]:
        order = jnp.argsort(rank)
        room = honest - jnp.cumsum(weight[order]) + weight[order]
        return jnp.zeros_like(weight).at[order].set(jnp.clip(room, 0, weight[order]))

    along = _top_component(-history, safe_divide(weight, weight.sum()), key)
    rankings = [
        -votes[None],  # those who were chosen before
        jnp.stack([along, -along]),  # either end of the top principal axis, where shifted junk lies
        history[probes],  # those nearest to a probe: honest workers with like data, if the probe is honest
        -history[probes],  # those farthest from it: honest workers with unlike data, if the probe colludes
    ]
    sets = jax.vmap(take_first)(jnp.concatenate(rankings))
    # Those who are absent may be the dishonest ones, and everyone present is then the best set.
    return jnp.concatenate([sets, jnp.where(usable.all(), sets[0], weight)[None]])


def _top_component(
    gram: Float[Array, "workers workers"], shares: Float[Array, " workers"], key: PRNGKeyArray
) -> Float[Array, " workers"]:
    """The workers' coordinates along their top principal axis, up to a factor."""
    means = dot(gram, shares)
    centred = gram - means[:, None] - means[None] + dot(shares, means)
    start = jax.random.normal(key, (1, len(shares)))
    return subspace_iteration(lambda along: dot(along * shares, centred), start, POWER_STEPS)[0]
