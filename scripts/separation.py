"""The smallest separation at which `learn_mixture` finds every component, for 8 to 128 components."""

import math
import warnings

import jax
import numpy as np

import jaxld
from jaxld import datasets

ROWS, DIM, SEEDS = 32_768, 128, 3


def finds_all(components: int, separation: float, seed: int) -> bool:
    """Whether the count is exact and every mean is within one sigma."""
    data_key, key = jax.random.split(jax.random.key(seed))
    data = datasets.spherical_mixture(data_key, ROWS, DIM, components, separation)
    means = np.asarray(jaxld.learn_mixture(data.x, 0.75 / components, key=key).means)
    errors = np.linalg.norm(np.asarray(data.model.means)[:, None] - means, axis=-1)
    return len(means) == components and errors.min(1).max() < 1


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    print("| components k | separation | sqrt(log k) | k^(1/4) |\n|---|---|---|---|")
    separation = 3.0
    for components in (8, 16, 32, 64, 128):
        while not all(finds_all(components, separation, seed) for seed in range(SEEDS)):
            separation += 0.5
        figures = f"{separation} | {math.sqrt(math.log(components)):.2f} | {components**0.25:.2f}"
        print(f"| {components} | {figures} |", flush=True)
        separation -= 0.5
