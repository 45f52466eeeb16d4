"""From the search's groups to would-be candidates, and to guesses of sigma. The tree's radii do not depend on them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.blocks import map_rows
from jaxld._core.keys import Draw
from jaxld._core.linalg import peak, root
from jaxld._core.sample import Sample, draw
from jaxld._core.shapes import gate
from jaxld._core.stage import stage
from jaxld._core.stats import widest_spread
from jaxld.decode.audit import failing_scales
from jaxld.decode.reduction import Entries
from jaxld.decode.scales import guess_sigmas, neighbourhoods
from jaxld.fit import HEAVY, Groups

TIGHT = 1.3  # times sigma; a measured class spreads a little more than its nominal bound
FULL = 0.9  # of alpha; above the tightest scale chance unions of junk abound, so a group must show nearly all of it
MEASURED = 2**15  # rows; a guess of sigma must allow for what its rows could hide, and every radius grows with it


@stage()
def propose(
    sample: Sample, groups: Groups, alpha: ArrayLike, trusted: bool, key: PRNGKeyArray
) -> tuple[Entries, Float[Array, " guesses"], Float[Array, " rows"]]:
    """An entry for each group, then for each union of groups; the sigmas to try; and the weight that none explains.

    This holds ListReduction's support test: an entry is valid only if it is heavy enough, and tight enough.
    """
    dim, classes, slots = sample.frame.dim, groups.classes, len(groups.classes.mass)
    parent = jnp.where(classes.parent < slots, classes.parent, jnp.arange(slots))
    unions = groups.averages.pooled(parent)
    unions = unions._replace(mass=jnp.where(unions.mass > 1.1 * groups.averages.mass, unions.mass, 0))
    means, variances, mass = jax.tree.map(lambda *halves: jnp.concatenate(halves), groups.averages, unions)

    index, weight, label = _labelled_rows(sample, groups, key)
    batch = sample.subsample(index, weight)
    x, weight = batch.x, batch.weight
    labels = jnp.stack([label, jnp.append(jnp.where(unions.mass[parent] > 0, parent, slots), slots)[label]])
    if sample.sigma is None:  # any group may lie among the rows that none explains
        unexplained = jnp.append(jnp.maximum(mass[:slots], mass[slots:][parent]), 0)[label] < FULL * alpha
        near = neighbourhoods(x, weight, unexplained, jnp.asarray(alpha), key)
        labels = jnp.concatenate([labels, jnp.where(near, 0, slots)])
    seen = jax.lax.map(lambda label: widest_spread(x, weight, label, slots, dim, key), labels)
    spreads = jnp.maximum(seen.likely[:2].ravel(), root(jax.lax.stop_gradient(variances)))
    steered = (jnp.arange(2 * slots) == 0) & trusted & (mass > 0)
    valid = (mass >= HEAVY * alpha) | steered
    if sample.sigma is not None:  # few rows in many columns cannot show that a group is tight, only that it is not
        valid &= (spreads <= TIGHT * sample.sigma) | (seen.least.ravel() <= sample.sigma)
        guesses, sigmas = sample.sigma[None], jnp.broadcast_to(sample.sigma, mass.shape)
    else:
        spreads = jnp.maximum(spreads, 1e-12)
        suspected = jnp.where(labels[2:].min(1) == 0, seen.likely[2:, 0], jnp.inf)
        if len(classes.shapes.basis):
            suspected = jnp.append(suspected, failing_scales(batch, label, alpha, slots, key))
        guesses = guess_sigmas(jnp.where(valid, spreads, jnp.inf), jnp.maximum(suspected, 1e-12))
        rung = jnp.minimum(jnp.sum(guesses < spreads[:, None], axis=1), jnp.isfinite(guesses).sum() - 1)
        valid, sigmas = valid & ((rung == 0) | (mass >= FULL * alpha)), guesses[rung]

    valid |= steered
    thresholds = jnp.append(classes.thresholds, root(gate(dim) * jax.lax.stop_gradient(unions.variances)))
    entries = Entries(
        means,
        sigmas,
        mass,
        valid,
        root(variances),
        thresholds,
        jnp.append(jnp.arange(slots), jnp.full(slots, -1)),
        steered,
    )
    explained = jnp.append(valid[:slots] | valid[slots:][parent], False)[label]
    return entries, guesses, jnp.zeros(len(sample.x)).at[index].max(jnp.where(explained, 0, weight))


def _labelled_rows(sample: Sample, groups: Groups, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Indices, weights and groups. The search's own batch will do, unless sigma is to be guessed from it."""
    classes, size = groups.classes, len(groups.indices)
    if sample.sigma is not None or size >= min(len(sample.x), MEASURED):
        return groups.indices, groups.weight, jnp.minimum(classes.label[:size], len(classes.mass))
    index, weight, _ = draw(sample.weight, MEASURED, key, Draw.SPREADS)
    top, label = map_rows(lambda x: peak(classes.scores(x)), sample.x[index], width=len(classes.mass))
    return index, weight, jnp.where(top > -jnp.inf, label, len(classes.mass))
