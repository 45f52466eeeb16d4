"""How large the radii are: on clean groups by their separation, and on images with a few trusted rows."""

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances

import jaxld
from jaxld import datasets

KEY = jax.random.key(0)

print("| separation | worst error | its radius |\n|---|---|---|")
for separation in (7, 9, 10, 12, 14, 20):
    data = datasets.spherical_mixture(KEY, 20_000, 64, 20, separation)
    result = jaxld.list_decode(data.x, np.bincount(data.labels).min() / 20_000, sigma=1.0, degree=1, key=KEY)
    errors = pairwise_distances(data.model.means, result.means)
    print(f"| {separation} | {errors.min(1).max():.2f} | {np.asarray(result.radii)[errors.argmin(1)].max():.2f} |")

x, labels = load_digits(return_X_y=True)
print("\n| trusted rows | error / diameter | radius / diameter |\n|---|---|---|")
for count in (5, 20):
    figures = []
    for digit in range(10):
        own = x[labels == digit]
        result = jaxld.list_decode(x, 0.09, trusted=np.random.default_rng(digit).permutation(own)[:count], key=KEY)
        figures.append([np.linalg.norm(result.means[0] - own.mean(0)), result.radii[0]])
    print("| {} | {:.2f} | {:.2f} |".format(count, *np.median(figures, axis=0) / pairwise_distances(x).max()))
