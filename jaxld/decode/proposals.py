"""From the search's components to would-be candidates, and to guesses of sigma. No radius depends on the candidates."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import root
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample, draw
from jaxld._core.shapes import Shapes
from jaxld._core.stage import stage
from jaxld._core.stats import widest_spread
from jaxld.decode.hidden import hidden_spheres
from jaxld.decode.reduction import Entries
from jaxld.decode.scales import guess_sigmas, neighbourhoods
from jaxld.decode.trusted import trusted_group
from jaxld.search import HEAVY, Found

TIGHT = 1.3  # times sigma; a measured class spreads a little more than its nominal bound
FULL = 0.9  # of alpha; above the tightest scale chance unions of junk abound, so a group must show nearly all of it
MEASURED = 2**15  # rows; a guess of sigma must allow for what its rows could hide, and every radius grows with it


class Proposals(NamedTuple):
    entries: Entries
    shapes: Shapes  # the search's, which the entries index
    guesses: Float[Array, " guesses"]  # of sigma; infinite where there are fewer
    unexplained: Float[Array, " rows"]  # the sample's weight that no valid component has
    unmatched: Bool[Array, ""]  # whether there are trusted rows, and they fit no group


@stage()
def propose(
    rows: Rows,
    sample: Sample,
    found: Found,
    alpha: ArrayLike,
    trusted: Float[Array, "trusted dim"] | None,
    key: PRNGKeyArray,
) -> Proposals:
    """An entry for each component, for each sphere that hides among them, and for the `trusted` rows' group.

    This holds ListReduction's support test: an entry is valid only if it is heavy enough, and tight enough.
    """
    (means, variances, mass), slots = found.averages, len(found.averages.mass)
    index, weight, label = _labelled_rows(sample, found, key)
    x = sample.x[index]
    labels = label[None]
    if sample.sigma is None:  # any group may lie among the rows that none explains
        near = neighbourhoods(x, weight, jnp.append(mass, 0)[label] < FULL * alpha, jnp.asarray(alpha), key)
        labels = jnp.concatenate([labels, jnp.where(near, 0, slots)])
    seen = jax.lax.map(lambda label: widest_spread(x, weight, label, slots, sample.frame.dim, key), labels)

    spreads = jnp.maximum(seen.likely[0], root(jax.lax.stop_gradient(variances)))
    valid = mass >= HEAVY * alpha
    if sample.sigma is not None:  # few rows in many columns cannot show that a group is tight, only that it is not
        valid &= (spreads <= TIGHT * sample.sigma) | (seen.least[0] <= sample.sigma)
    thresholds, unsteered = found.components.thresholds, jnp.zeros(slots, bool)
    components = Entries(means, spreads, mass, valid, root(variances), thresholds, jnp.arange(slots), unsteered)
    entries = components.followed_by(hidden_spheres(rows, found, alpha, key))
    unmatched = jnp.asarray(False)
    if trusted is not None:
        entries, unmatched = trusted_group(rows, sample, found, entries, trusted, alpha)

    # So far `sigmas` are the entries' own spreads. Each now takes the least guess that covers it.
    if sample.sigma is None:
        spreads = jnp.maximum(entries.sigmas, 1e-12)
        suspected = jnp.where(labels[1:].min(1) == 0, jnp.maximum(seen.likely[1:, 0], 1e-12), jnp.inf)
        guesses = guess_sigmas(jnp.where(entries.valid, spreads, jnp.inf), suspected)
        rung = jnp.minimum(jnp.sum(guesses < spreads[:, None], axis=1), jnp.isfinite(guesses).sum() - 1)
    else:
        guesses, rung = sample.guesses, jnp.zeros(len(entries.valid), int)
    valid = entries.valid & ((rung == 0) | (entries.support >= FULL * alpha) | entries.steered)
    entries = dataclasses.replace(entries, sigmas=guesses[rung], valid=valid)

    explained = jnp.append(valid[:slots], False)[label]
    unexplained = jnp.zeros(len(sample.x)).at[index].max(jnp.where(explained, 0, weight))
    return Proposals(entries, found.components.shapes, guesses, unexplained, unmatched)


def _labelled_rows(sample: Sample, found: Found, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Places in the sample, weights and components. The search's batch will do, unless sigma is to be guessed."""
    if sample.sigma is not None or len(found.places) >= min(len(sample.x), MEASURED):
        return found.places, found.batch.weight, found.label
    index, weight, _ = draw(sample.weight, MEASURED, key, Draw.SPREADS)
    return index, weight, found.label_of(sample.frame.lift(sample.x[index]))
