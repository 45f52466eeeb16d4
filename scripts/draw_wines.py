"""Draw the README's picture: three kinds of wine among junk, as four clusterers see them."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale

import jaxld

wines, kinds = load_wine(return_X_y=True)
junk = wines.min(0) + np.ptp(wines, axis=0) * np.random.default_rng(0).uniform(-0.5, 1.5, (35, 13))
x = np.concatenate([wines, junk])
found = {
    "jaxld": jaxld.learn_mixture(x, 0.1, key=jax.random.key(0)).predict(x),
    "KMeans, told the count": KMeans(3, n_init=10, random_state=0).fit_predict(scale(x)),
    "GaussianMixture, told the count": GaussianMixture(3, random_state=0).fit_predict(scale(x)),
    "HDBSCAN": HDBSCAN(21, min_samples=10, copy=True).fit_predict(scale(x)),
}
figure, axes = plt.subplots(1, 4, figsize=(12, 3.1), sharey=True, layout="constrained")
for ax, (name, labels) in zip(axes, found.items(), strict=True):
    labels = np.asarray(labels)
    ax.scatter(*x[labels >= 0][:, [0, 6]].T, c=labels[labels >= 0], cmap="tab10", vmin=0, vmax=9, s=14)
    ax.scatter(*x[labels < 0][:, [0, 6]].T, c="0.6", marker="x", s=14, linewidths=0.8)
    ax.set(
        title=f"{name}\nadjusted Rand index {adjusted_rand_score(kinds, labels[: len(kinds)]):.2f}", xlabel="alcohol"
    )
axes[0].set(ylabel="flavanoids")
figure.savefig(Path(__file__).parents[1] / "docs" / "wines.png", dpi=90)
