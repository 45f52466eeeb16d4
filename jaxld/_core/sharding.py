"""Rows that are spread over a mesh of devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.sharding import AbstractMesh, AxisType
from jaxtyping import Array

from jaxld._core.stage import is_traced, with_standard_promotion

Function = TypeVar("Function", bound=Callable[..., Any])


def replicate(tree: Any, like: Array) -> Any:
    """A whole copy of `tree` on every device of the mesh that holds `like`."""
    mesh = jax.typeof(like).sharding.mesh
    if mesh.empty or mesh.are_all_axes_manual:
        return tree
    return jax.lax.with_sharding_constraint(tree, jax.NamedSharding(mesh, jax.P()))


def on_any_mesh(function: Function) -> Function:
    """Let an entry point take arrays on explicit mesh axes, and those of one device inside `jax.shard_map`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays, rest = eqx.partition((args, kwargs), lambda leaf: isinstance(leaf, jax.Array), is_leaf=_is_plain_list)

        def rejoined(arrays: Any) -> Any:
            args, kwargs = eqx.combine(arrays, rest, is_leaf=_is_plain_list)
            return function(*args, **kwargs)

        types = [jax.typeof(array) for array in jax.tree.leaves(arrays)]
        if varying := tuple({axis for each in types for axis in each.manual_axis_type.varying}):
            # jaxld's loops start from constants and end with values that vary by device, which shard_map's check
            # refuses. So the function runs inside a second shard_map that does not check.
            unchecked = jax.jit(jax.shard_map(rejoined, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
            mesh = jax.sharding.get_abstract_mesh()

            def on_spare_axis(arrays: Any) -> Any:
                with jax.sharding.use_abstract_mesh(_with_spare_axis(mesh)):
                    result = unchecked(arrays)
                result = jax.sharding.reshard(result, jax.NamedSharding(mesh, jax.P()))
                return jax.lax.pcast(result, varying, to="varying")

            return jax.jit(on_spare_axis)(arrays)
        sharded = [array for array in jax.tree.leaves(arrays) if jax.typeof(array).sharding.mesh.explicit_axes]
        if jax.sharding.get_abstract_mesh().explicit_axes:
            context = contextlib.nullcontext()
        elif not sharded:
            return function(*args, **kwargs)
        elif is_traced(arrays):
            context = jax.sharding.use_abstract_mesh(jax.typeof(sharded[0]).sharding.mesh)
        else:
            context = jax.set_mesh(sharded[0].sharding.mesh)
        with context:  # on explicit axes a sum over rows raises, so the compiler must place the intermediates
            return jax.sharding.auto_axes(rejoined, out_sharding=jax.P())(arrays)

    return cast(Function, with_standard_promotion(call))


def _with_spare_axis(mesh: AbstractMesh) -> AbstractMesh:
    """A nested shard_map needs an axis that is not manual yet. One of size 1 moves nothing."""
    axes = (*mesh.axis_sizes, 1), (*mesh.axis_names, "jaxld"), (*mesh.axis_types, AxisType.Auto)
    return AbstractMesh(*axes, abstract_device=mesh.abstract_device)


def _is_plain_list(node: Any) -> bool:
    """Nested lists of numbers would be slow to walk."""
    return isinstance(node, list) and len(node) > 0 and isinstance(node[0], list | float | int)
