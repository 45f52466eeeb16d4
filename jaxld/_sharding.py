"""Rows that are spread over a mesh of devices."""

from typing import Any

import jax
from jaxtyping import Array


def replicate(tree: Any, like: Array) -> Any:
    """A whole copy of `tree` on every device of the mesh that holds `like`."""
    mesh = jax.typeof(like).sharding.mesh
    return tree if mesh.empty else jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))
