"""Shared problems. Most tests keep to these shapes, because each new shape is compiled afresh."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxld import datasets

ROWS, DIM, ALPHA = 2000, 8, 0.1
KEY = jax.random.key(0)
ROOT = Path(__file__).parents[1]


def known_limit(reason):
    """A case under "Limits" in docs/mixtures.md. It must fail, so that the page is rewritten when it is mended."""
    return pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)


def corrupted(attack, seed=0, alpha=ALPHA):
    return datasets.corrupted_gaussian(jax.random.key(seed), ROWS, DIM, alpha, attack)


def mixture(seed=0, **options):
    options = {"components": 3, "separation": 10, "weights": [7, 2, 1.5]} | options
    return datasets.spherical_mixture(jax.random.key(seed), ROWS, DIM, **options)


def own_means(x, labels):
    """Each class's own sample mean: what an oracle would report."""
    return np.array([x[labels == j].mean(0, dtype=float) for j in range(labels.max() + 1)])


def gaps(targets, result):
    """Distances from each target to each valid mean."""
    means = np.asarray(result.means, float)[np.asarray(result.valid)]
    return np.linalg.norm(np.atleast_2d(targets)[:, None] - means, axis=-1)


def radius_holds(mean, result):
    """Whether each mean is within the radius of its nearest candidate. An infinite one denies that, and so fails."""
    distances = gaps(mean, result)
    radii = np.asarray(result.radii)[distances.argmin(1)]
    return np.all((distances.min(1) <= radii) & np.isfinite(radii))


def start_python(code, *arguments, **environment):
    """A new interpreter, for settings that must be made before JAX starts."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT / "tests", env=os.environ | environment, **options)


def output_of(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors[-3000:]
    return out


def in_a_row(rng, *groups):
    """Rows from (count, place on the first axis, sigma) groups, in order."""
    parts = [place * np.eye(DIM)[0] + sigma * rng.standard_normal((count, DIM)) for count, place, sigma in groups]
    return np.float32(np.concatenate(parts))
