"""The search's components as entries of the list, with the widest spread of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import safe_sqrt
from jaxld._core.sample import Sample, draw
from jaxld._core.stage import stage
from jaxld._core.stats import widest_spread
from jaxld.decode.reduction import Entries
from jaxld.search import HEAVY, Found

TIGHT = 1.3  # times sigma; a measured class spreads a little more than its nominal bound
MEASURED = 2**15  # rows; a guess of sigma must allow for what its rows could hide, and every radius grows with it


class Classes(NamedTuple):
    entries: Entries  # their `sigmas` are their own widest spreads
    spreads: Float[Array, " k"]  # the same, but infinite for an entry that is not valid
    unexplained: Float[Array, " rows"]  # the sample's weight that no valid entry has


@stage()
def measure_classes(sample: Sample, found: Found, alpha: ArrayLike, key: PRNGKeyArray) -> Classes:
    """This is ListReduction's support test: an entry is valid only if it is heavy enough, and tight enough."""
    (means, variances, mass), slots = found.averages, len(found.averages.mass)
    index, weight, label = _labelled_rows(sample, found, key)
    seen = widest_spread(sample.x[index], weight, label, slots, sample.frame.dim, key)
    spreads = jnp.maximum(jnp.maximum(seen.likely, safe_sqrt(jax.lax.stop_gradient(variances))), 1e-12)
    valid = mass >= HEAVY * alpha
    if sample.sigma is not None:  # few rows in many columns cannot show that a group is tight, only that it is not
        valid &= (spreads <= TIGHT * sample.sigma) | (seen.least <= sample.sigma)

    entries = Entries.of(
        means, spreads, mass, valid, safe_sqrt(variances), found.components.thresholds, jnp.arange(slots)
    )
    explained = jnp.append(valid, False)[label]
    unexplained = jnp.zeros(len(sample.x)).at[index].max(jnp.where(explained, 0, weight))
    return Classes(entries, jnp.where(valid, spreads, jnp.inf), unexplained)


def _labelled_rows(sample: Sample, found: Found, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Places in the sample, weights and components. The search's batch will do, unless sigma is to be guessed."""
    if sample.sigma is not None or len(found.places) >= min(len(sample.x), MEASURED):
        return found.places, found.batch.weight, found.label
    index, weight, _ = draw(sample.weight, MEASURED, key, Draw.SPREADS)
    return index, weight, found.label_of(sample.frame.lift(sample.x[index]))
