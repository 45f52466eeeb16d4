"""Section 4: LearnIdentityCovarianceGMM if the sample has a sigma, and LearnSphericalGMM if not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import dot
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, is_traced, stage
from jaxld.decode.audit import failing_scales
from jaxld.decode.forest import grow_forest, plant, tails_of
from jaxld.decode.scales import GUESSES, ladder
from jaxld.fit import HEAVY, Averages
from jaxld.mixture.class_means import class_means
from jaxld.mixture.hypotheses import cluster, guess_from_pairs
from jaxld.mixture.subspace import Subspace, find_subspace

MOST_PROBES = 4096
UNFILTERED = 2.0  # times its mean spread: junk may stretch a hypothesis so far, and a second component goes further
PLAIN = 1.5  # the same where no filter follows: the stub of a trail stays in a leaf, and a skewed class is longer


def learn_spheres(
    rows: Rows, sample: Sample, share: float, degree: int, key: PRNGKeyArray, *, compiled: bool, progress: bool
) -> tuple[Averages, Bool[Array, ""]]:
    """The components, and whether the trees ran out of steps or room."""
    keys = list(jax.random.split(jax.random.fold_in(key, Draw.LEARNER), 4))
    reduced = _reduced(sample, find_subspace(sample, share, keys[0]))
    if sample.sigma is None:
        guesses = guess_from_pairs(reduced, share, min(bucket(32 / share), MOST_PROBES), keys[1])
    else:
        guesses = sample.guesses
    label, complete = _classes(
        reduced, guesses, share, UNFILTERED, degree, keys[2], compiled=compiled, progress=progress
    )
    return class_means(rows, sample, reduced, label, bucket(1 / (HEAVY * share)), keys[3]), ~complete


def spheres_within(
    share: float, degree: int, key: PRNGKeyArray, sample: Sample, label: Int[Array, " rows"], slots: int, **driver: bool
) -> Int[Array, " rows"] | None:
    """The same learner, on those of the search's groups that fail their check: each row's class, or -1.

    None if no group fails, so that the trees need not even be compiled.
    """
    scales = failing_scales(sample, label, share, slots, key)
    if not is_traced(scales) and np.isinf(scales).all():
        return None
    return _classes(*_suspects(sample, label, scales), share, PLAIN, degree, key, **driver)[0]


@stage()
def _suspects(sample: Sample, label: Array, scales: Float[Array, " slots"]) -> tuple[Sample, Float[Array, " guesses"]]:
    weight = jnp.where(jnp.append(scales, jnp.inf)[label] < jnp.inf, sample.weight, 0)
    return dataclasses.replace(sample, weight=weight), ladder(scales, GUESSES)


def _classes(
    sample: Sample,
    guesses: Array,
    share: float,
    stretch: float,
    degree: int,
    key: PRNGKeyArray,
    *,
    compiled: bool,
    progress: bool,
) -> tuple[Int[Array, " rows"], Bool[Array, ""]]:
    """List decoding at each guess, then each row's class of hypotheses; and whether every tree was finished."""
    tails = tails_of(sample, HEAVY * share, 1e-3, False)
    roots = plant(sample, guesses, tails, share, key)
    forest = grow_forest(sample, roots, tails, share, degree, key, compiled=compiled, progress=progress)[0]
    return cluster(sample, forest, share, stretch, key), forest.complete


@stage()
def _reduced(sample: Sample, subspace: Subspace) -> Sample:
    frame = dataclasses.replace(sample.frame, basis=None, dim=len(subspace.basis))
    return dataclasses.replace(sample, x=dot(sample.x - subspace.origin[None], subspace.basis.T), frame=frame)
