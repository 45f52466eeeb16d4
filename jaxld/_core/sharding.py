"""Rows that are spread over a mesh of devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jaxtyping import Array

from jaxld._core.result import is_traced

Function = TypeVar("Function", bound=Callable[..., Any])


def replicate(tree: Any, like: Array) -> Any:
    """A whole copy of `tree` on every device of the mesh that holds `like`."""
    mesh = jax.typeof(like).sharding.mesh
    return tree if mesh.empty else jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))


def with_automatic_axes(function: Function) -> Function:
    """Leave the placing of intermediates to the compiler even on explicit mesh axes, where sums over rows raise."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        def is_array(leaf: Any) -> bool:
            return isinstance(leaf, jax.Array)

        def is_plain_list(node: Any) -> bool:  # nested lists of numbers would be slow to walk
            return isinstance(node, list) and len(node) > 0 and isinstance(node[0], list | float | int)

        arrays, rest = eqx.partition((args, kwargs), is_array, is_leaf=is_plain_list)
        sharded = [array for array in jax.tree.leaves(arrays) if jax.typeof(array).sharding.mesh.explicit_axes]
        if jax.sharding.get_abstract_mesh().explicit_axes:
            context = contextlib.nullcontext()
        elif not sharded:
            return function(*args, **kwargs)
        elif is_traced(arrays):
            context = jax.sharding.use_abstract_mesh(jax.typeof(sharded[0]).sharding.mesh)
        else:
            context = jax.set_mesh(sharded[0].sharding.mesh)

        def rejoined(arrays: Any) -> Any:
            args, kwargs = eqx.combine(arrays, rest, is_leaf=is_plain_list)
            return function(*args, **kwargs)

        with context:
            return jax.sharding.auto_axes(rejoined, out_sharding=jax.P())(arrays)

    return cast(Function, call)
