"""Section 4: LearnIdentityCovarianceGMM if the sample has a sigma, and LearnSphericalGMM if not."""

import dataclasses

import jax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import dot
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, stage
from jaxld.decode.forest import grow_forest, plant, tails_of
from jaxld.mixture.class_means import class_means
from jaxld.mixture.hypotheses import cluster, guess_from_pairs
from jaxld.mixture.subspace import Subspace, find_subspace
from jaxld.search import HEAVY, Averages

MOST_PROBES = 4096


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
    tails = tails_of(reduced, HEAVY * share, 1e-3, False)
    roots = plant(reduced, guesses, tails, share, keys[2])
    forest = grow_forest(reduced, roots, tails, share, degree, keys[2], compiled=compiled, progress=progress)[0]
    label = cluster(reduced, forest, share, keys[2])
    return class_means(rows, sample, reduced, label, bucket(1 / (HEAVY * share)), keys[3]), ~forest.complete


@stage()
def _reduced(sample: Sample, subspace: Subspace) -> Sample:
    frame = dataclasses.replace(sample.frame, basis=None, dim=len(subspace.basis))
    return dataclasses.replace(sample, x=dot(sample.x - subspace.origin[None], subspace.basis.T), frame=frame)
