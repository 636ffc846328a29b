"""Workarounds for operations that are slow on XLA:CPU. Other platforms use the definitions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from longseq import hardware

_Function = Callable[..., Any]


def _replace_on_cpu(definition: _Function) -> Callable[[_Function], _Function]:
    """Makes the decorated function the CPU's implementation of `definition`."""

    def decorate(workaround: _Function) -> _Function:
        @functools.wraps(workaround)
        def dispatch(*arguments: Any, **options: Any) -> Any:
            return (workaround if hardware.is_cpu_target() else definition)(*arguments, **options)

        return dispatch

    return decorate


# XLA:CPU allocates a fresh buffer on every call for a product that feeds a reduction, which takes
# several times as long as the arithmetic. The next four therefore reduce with a matmul.


@_replace_on_cpu(lambda x, vector: (x * vector).sum(-1))
def dot_vector(x: Float[Array, "... D"], vector: Float[Array, "D"]) -> Float[Array, "..."]:
    return jnp.matmul(x, vector, precision="highest")


def rowwise_dot(a: Float[Array, "... D"], b: Float[Array, "... D"]) -> Float[Array, "..."]:
    """Returns `(a * b).sum(-1)` in float32."""
    return dot_vector(a.astype(jnp.float32) * b, jnp.ones(a.shape[-1], jnp.float32))


@_replace_on_cpu(lambda x, factor: x * factor[..., None])
def scale_rows(x: Float[Array, "... D"], factor: Float[Array, "..."]) -> Float[Array, "... D"]:
    ones = jnp.ones((1, x.shape[-1]), factor.dtype)
    return x * jnp.matmul(factor[..., None], ones, precision="highest")


@_replace_on_cpu(lambda x: x.sum(range(x.ndim - 1)))
def sum_columns(x: Float[Array, "... D"]) -> Float[Array, "D"]:
    return jnp.tensordot(jnp.ones(x.shape[:-1], x.dtype), x, x.ndim - 1, precision="highest")


def _rotate_halves_elementwise(x: Array, cos: Array, sin: Array) -> Array:
    halves, signs = x.reshape(*x.shape[:-1], 2, -1), jnp.array([[-1.0], [1.0]])
    rotated = halves * cos[..., None, :] + halves[..., ::-1, :] * (signs * sin[..., None, :])
    return rotated.reshape(x.shape)


@_replace_on_cpu(_rotate_halves_elementwise)
def rotate_halves(x: Float[Array, "... D"], cos: Array, sin: Array) -> Float[Array, "... D"]:
    """Rotates the pairs (i, i + D / 2). XLA:CPU does not vectorize the reversed read."""
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@_replace_on_cpu(jax.lax.dot_general)
def dot_general(x: Array, kernel: Array, *arguments: Any, **options: Any) -> Array:
    """For `nnx.Linear`. On several devices, flattening the tokens would reshard them."""
    if jax.sharding.get_abstract_mesh().size > 1:
        return jax.lax.dot_general(x, kernel, *arguments, **options)
    return _matmul(x, kernel)


@jax.custom_vjp
def _matmul(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
    return x @ kernel


def _matmul_bwd(residuals: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    if len(kernel) <= kernel.shape[1]:
        return d_out @ kernel.T, _contract_tokens(x, d_out)
    return d_out @ kernel.T, optimization_barrier(_contract_tokens(d_out, x)).T


def _contract_tokens(lhs: Array, rhs: Array) -> Array:
    """The fast matmul does not support a transposed LHS, so materialize the smaller transpose."""
    lhs, rhs = (x.reshape(-1, x.shape[-1]) for x in (lhs, rhs))
    return optimization_barrier(optimization_barrier(lhs).T) @ rhs


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_bwd)


@_replace_on_cpu(lambda x: x)
def parallelize_matmul(product: Array) -> Array:
    """The identity. A batch of small matmuls runs on one core unless a maximum consumes it."""
    return jnp.minimum(product, product.max(-1, keepdims=True))


@_replace_on_cpu(lambda x: x)
def fix_layout(x: Array) -> Array:
    """The identity. Stops XLA:CPU from folding a transpose into a slower matmul."""
    return optimization_barrier(x)


@_replace_on_cpu(lambda function, _: function)
def preserve_remat(function: _Function, skip: _Function) -> _Function:
    """Outside a loop or a branch, XLA:CPU undoes rematerialization, so add a branch.

    `skip` has the signature of `function`. It runs only if the first argument starts with NaN.
    """
    return lambda x, *rest: jax.lax.cond(jnp.isnan(x[(0,) * x.ndim]), skip, function, x, *rest)
