"""Section 4: LearnIdentityCovarianceGMM if the sample has a sigma, and LearnSphericalGMM if not."""

import dataclasses

import jax
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import dot
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, stage
from jaxld.decode.forest import grow_forest
from jaxld.decode.guesses import guess_sigmas
from jaxld.decode.spheres import seed_count
from jaxld.decode.worklist import Problem
from jaxld.mixture.class_means import class_means
from jaxld.mixture.hypotheses import cluster
from jaxld.mixture.subspace import Subspace, find_subspace
from jaxld.multifilter import Tails
from jaxld.search import HEAVY, Averages


def learn_spheres(
    rows: Rows, sample: Sample, share: float, degree: int, key: PRNGKeyArray, *, traceable: bool, progress: bool
) -> tuple[Averages, Bool[Array, ""]]:
    """The components, and whether the trees ran out of steps or room."""
    keys = list(jax.random.split(jax.random.fold_in(key, Draw.LEARNER), 4))
    reduced = _reduced(sample, find_subspace(sample, share, keys[0]))
    guesses = guess_sigmas(reduced, share, keys[1]) if sample.sigma is None else sample.guesses
    tails = Tails.of(reduced.weight, HEAVY * share, reduced.x.shape[1], step=reduced.step)
    problem = Problem(reduced.x, reduced.weight, tails, keys[2])
    forest, _ = grow_forest(problem, guesses, share, degree, traceable=traceable, progress=progress)
    classes = cluster(reduced, forest, guesses, share, seed_count(share), bucket(1 / (HEAVY * share)), keys[2])
    return class_means(rows, sample, reduced, classes, keys[3]), ~forest.complete


@stage()
def _reduced(sample: Sample, subspace: Subspace) -> Sample:
    frame = dataclasses.replace(sample.frame, basis=None, dim=float(len(subspace.basis)))
    return dataclasses.replace(sample, x=dot(sample.x - subspace.origin[None], subspace.basis.T), frame=frame)
