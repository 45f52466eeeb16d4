"""`jax.jit` for the pipeline's large stages, with a bound on how many compiled programs stay alive."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

# On a CPU a large stage's program holds about a thousand memory maps, and Linux ends a process at 65,530 of them.
# JAX's own cache never lets go, so a service would crash after a few dozen differently shaped tables.
PROGRAMS = 6  # for each stage
MANY_PROGRAMS = 64  # for a stage whose programs are small
# Only the outermost `jit` takes these. On a GPU, tuning Triton's products would be most of a first call.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
if jax.__version_info__ < (0, 11):  # this version's older CPU code generator compiles in two thirds of the time
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False
State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., Any])


def with_standard_promotion(function: Function) -> Function:
    """jaxld's own code broadcasts and promotes as NumPy does, however strictly the caller's is checked."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return cast(Function, call)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore


@jax.jit
def _zero() -> int:
    """Traced inside another `jit`, even where a stage's own arguments are constants."""
    return 0


def stage(*static: str, keep: int = PROGRAMS) -> Callable[[Function], Function]:
    """Jit a function, and `keep` its most recent programs. The arguments named `static` are compile-time constants."""

    def decorate(function: Function) -> Function:
        @functools.lru_cache(keep)
        def program(constants: tuple[tuple[str, Any], ...], outermost: bool, *_signature: Any) -> Any:
            # JAX holds its programs only as long as the function that they were compiled from.
            fresh = functools.wraps(function)(lambda **named: function(**named, **dict(constants)))
            return jax.jit(fresh, compiler_options=COMPILER_OPTIONS if outermost else None)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
            named = (function.__kwdefaults__ or {}) | named
            constants = tuple((name, named.pop(name)) for name in static)
            leaves, structure = jax.tree.flatten(named)
            shapes = tuple(leaf.shape if eqx.is_array(leaf) else () for leaf in leaves)
            outermost = not is_traced((leaves, _zero()))
            return program(constants, outermost, structure, shapes)(**named)

        return cast(Function, with_standard_promotion(call))

    return decorate


def where_needed(condition: ArrayLike, compute: Callable[[], State], otherwise: State) -> State:
    """`compute()` if `condition`, else `otherwise`.

    Under vmap `lax.cond` would always compute. This does so only if some member of the batch needs it.
    """

    def selected() -> State:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), compute(), otherwise)

    return jax.lax.cond(_anywhere_in_batch(condition), selected, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _anywhere_in_batch(condition: Any) -> Any:
    return condition


_anywhere_in_batch.def_vmap(lambda _size, _batched, conditions: (_anywhere_in_batch(conditions.any()), False))


def bucket(size: float, steps: int = 1) -> int:
    """The next of `steps` sizes in each octave, so that similar problems share their compiled programs."""
    whole = max(int(-(-size // 1)), 1)
    step = max(2 ** (whole - 1).bit_length() // (2 * steps), 1)
    return -(-whole // step) * step
