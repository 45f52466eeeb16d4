"""Find the mean of 1,000 real rows among 19,000 of junk."""

import jax
import numpy as np

import jaxld
from jaxld import datasets

data_key, key = jax.random.split(jax.random.key(0))
data = datasets.corrupted_gaussian(data_key, rows=20_000, dim=64, alpha=0.05, attack="crumbs")
result = jaxld.list_decode(data.x, alpha=0.05, sigma=1.0, key=key)

errors = np.linalg.norm(np.asarray(result.means) - data.mean, axis=1)
print("candidate  support  certified radius  true error")
for i, (support, radius, error) in enumerate(zip(result.support.tolist(), result.radii.tolist(), errors, strict=True)):
    print(f"{i:9}  {support:7.1%}  {radius:16.2f}  {error:10.2f}{'  <- nearest' if error == errors.min() else ''}")

print("\nFor comparison, the true error of")
others = {
    "mean": data.x.mean(0),
    "median": np.median(data.x, axis=0),
    "real rows' mean": data.x[data.is_inlier].mean(0),
}
for name, estimate in others.items():
    print(f"  the {name}: {np.linalg.norm(estimate - data.mean):.2f}")
