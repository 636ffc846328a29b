"""Converts a JAX function with static shapes to an ONNX graph, through jax2onnx.

The function is first retraced into a subset of primitives. jax2onnx does not clamp the indices of
`gather` and `dynamic_slice` as XLA does, and it converts some other primitives to operators that
onnxruntime lacks or runs slowly. `_RULES` replaces those with equivalent primitives.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
from jax import lax
from jax.extend import core
from jax.sharding import AbstractDevice, AbstractMesh
from jaxtyping import Array

from longseq.checkpoint.onnx.simplify import simplify_model

OPSET = 21

# The trace must not depend on the attached device, or include the workarounds for XLA:CPU.
_TARGET_MESH = AbstractMesh(
    (), (), abstract_device=AbstractDevice("onnx", num_cores=1, platform="onnx")
)
_INLINED_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_IDENTITIES = {"optimization_barrier", "stop_gradient", "copy", "name"}

# It warns about each intermediate value to which jax2onnx gives no type.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)


def convert_function(function: Callable[..., Sequence[Array]], *inputs: Any) -> onnx.GraphProto:
    """`inputs` have the shapes and dtypes of the arguments of `function`."""
    with jax.sharding.use_abstract_mesh(_TARGET_MESH):
        jaxpr = jax.make_jaxpr(function)(*inputs)
    # jax2onnx patches jax.numpy and Flax while it traces, so it gets a finished jaxpr.
    jaxpr = _rewrite_jaxpr(jaxpr)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    model: Any = jax2onnx.to_onnx(core.jaxpr_as_fun(jaxpr), specs, opset=OPSET)
    return simplify_model(model)


def _rewrite_jaxpr(jaxpr: Any) -> Any:
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals]
    return jax.make_jaxpr(functools.partial(_evaluate_jaxpr, jaxpr))(*specs)


def _evaluate_jaxpr(jaxpr: Any, *arguments: Any) -> list[Any]:
    """Evaluates the equations that the outputs of an open or closed `jaxpr` depend on."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read_value(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in _list_live_equations(jaxpr):
        outputs = _evaluate_equation(equation, *map(read_value, equation.invars))
        outputs = outputs if equation.primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _list_live_equations(jaxpr: Any) -> list[Any]:
    live_ids, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _evaluate_equation(equation: Any, *inputs: Any) -> Any:
    primitive, params = equation.primitive, dict(equation.params)
    if primitive.name in _IDENTITIES:
        return inputs if primitive.multiple_results else inputs[0]
    if primitive.name in _INLINED_CALLS:
        return _evaluate_jaxpr(params.get("jaxpr") or params["call_jaxpr"], *inputs)
    if primitive.name == "call_hi_primitive":  # Newer JAX's form of custom_vjp and checkpoint.
        expand = functools.partial(primitive.to_lojax, **params)
        return _evaluate_jaxpr(jax.make_jaxpr(expand)(*inputs), *inputs)
    if primitive.name == "scan" and params["length"] == 1:
        return _inline_single_iteration(equation, *inputs)
    if primitive.name == "scan" and params["reverse"]:
        return _scan_flipped(equation, *inputs)
    if primitive.name.startswith("scatter") and np.shape(inputs[2])[:1] > (1,):
        # jax2onnx would broadcast other arrays in a scan to the first axis of these updates.
        scatter = jax.vmap(functools.partial(primitive.bind, **params))
        return scatter(*(jnp.asarray(x)[None] for x in inputs))[0]
    if rule := _RULES.get(primitive.name):
        result = rule(*inputs, **params)
        if result is not None:
            return result
    for key in params.keys() & {"jaxpr", "body_jaxpr", "cond_jaxpr"}:
        params[key] = _rewrite_jaxpr(params[key])
    return primitive.bind(*inputs, **params)


def _inline_single_iteration(scan: Any, *inputs: Any) -> list[Array]:
    body = scan.params["jaxpr"]
    arguments = (lax.reshape(x, aval.shape) for x, aval in zip(inputs, body.in_avals, strict=True))
    outputs = zip(_evaluate_jaxpr(body, *arguments), scan.outvars, strict=True)
    return [lax.reshape(x, variable.aval.shape) for x, variable in outputs]


def _scan_flipped(scan: Any, *inputs: Any) -> list[Array]:
    """jax2onnx has no reverse scan. A stacked array has one axis more than its slice."""

    def flip_stacked(arrays: Sequence[Any], slices: Sequence[Any]) -> list[Any]:
        pairs = zip(arrays, slices, strict=True)
        return [lax.rev(x, (0,)) if np.ndim(x) > aval.ndim else x for x, aval in pairs]

    body, forward_scan = scan.params["jaxpr"], scan.replace(params=scan.params | {"reverse": False})
    outputs = _evaluate_equation(forward_scan, *flip_stacked(inputs, body.in_avals))
    return flip_stacked(outputs, body.out_avals)


def _nest_branches(index: Array, *operands: Any, branches: Sequence[Any], **_: Any) -> list[Any]:
    """jax2onnx converts only a `cond` of two branches."""
    first_branch = functools.partial(_evaluate_jaxpr, branches[0])
    if len(branches) == 1:
        return first_branch(*operands)
    return lax.cond(
        index <= 0,
        first_branch,
        lambda *operands: _nest_branches(index - 1, *operands, branches=branches[1:]),
        *operands,
    )


def _reshape_broadcast(x: Array, *, shape: tuple[int, ...], **_: Any) -> Array | None:
    return lax.reshape(x, shape) if np.size(x) == math.prod(shape) else None


def _flatten_matmul(lhs: Array, rhs: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    """jax2onnx emits Einsum unless each operand has one free and one contracting axis."""
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free = [i for i in range(lhs.ndim) if i not in (*lhs_batch, *lhs_contracting)]
    rhs_free = [i for i in range(rhs.ndim) if i not in (*rhs_batch, *rhs_contracting)]
    shape = [lhs.shape[i] for i in (*lhs_batch, *lhs_free)] + [rhs.shape[i] for i in rhs_free]

    def merge_axes(x: Array, *groups: Sequence[int]) -> Array:
        groups = groups if lhs_batch else groups[1:]
        sizes = [math.prod(x.shape[i] for i in group) for group in groups]
        return lax.reshape(lax.transpose(x, [i for group in groups for i in group]), sizes)

    product = jnp.matmul(
        merge_axes(lhs, lhs_batch, lhs_free, lhs_contracting),
        merge_axes(rhs, rhs_batch, rhs_contracting, rhs_free),
    )
    return lax.reshape(product, shape)


def _widen_select(predicate: Array, *cases: Array) -> Array | None:
    """onnxruntime has no Where for small or unsigned integers."""
    dtype = jnp.result_type(cases[0])
    if not jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.int32:
        return None
    widened = (lax.convert_element_type(x, jnp.int32) for x in cases)
    return lax.convert_element_type(lax.select_n(predicate, *widened), dtype)


def _scan_maximum(x: Array, *, axis: int, reverse: bool) -> Array:
    """`cummax` in log2(length) steps. jax2onnx emits MaxPool, which takes no integers."""
    length = x.shape[axis]
    for level in range((length - 1).bit_length()):
        index = lax.iota(jnp.int32, length) + (2**level if reverse else -(2**level))
        x = lax.max(x, _take_in_bounds(x, _clamp_index(index, length - 1), axis))
    return x


def _compare_integers(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array | None:
    """The total order of `searchsorted` differs from `compare` only for floats."""
    return compare(x, y) if jnp.issubdtype(jnp.result_type(x), jnp.integer) else None


def _clamp_index(index: Array, maximum: int) -> Array:
    return lax.min(lax.max(lax.convert_element_type(index, jnp.int32), 0), maximum)


def _take_in_bounds(x: Array, indices: Array, axis: int) -> Array:
    """`indices` is one-dimensional. Only a gather of rows converts without transposes."""
    outer_shape, inner_shape = x.shape[:axis], x.shape[axis + 1 :]
    outer_size, inner_size = math.prod(outer_shape), math.prod(inner_shape)
    rows = indices
    if outer_size != 1:
        rows = lax.iota(jnp.int32, outer_size)[:, None] * x.shape[axis] + indices
    result = lax.gather(
        lax.reshape(x, (outer_size * x.shape[axis], inner_size)),
        lax.reshape(rows, (rows.size, 1)),
        lax.GatherDimensionNumbers((1,), (0,), (0,)),
        (1, inner_size),
        mode="promise_in_bounds",
    )
    return lax.reshape(result, (*outer_shape, len(indices), *inner_shape))


def _clamp_dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    if tuple(slice_sizes) == x.shape:
        return x
    clamped_starts = [
        np.int32(0) if size == length else _clamp_index(start, length - size)
        for start, size, length in zip(starts, slice_sizes, x.shape, strict=True)
    ]
    return lax.dynamic_slice(x, clamped_starts, slice_sizes, allow_negative_indices=False)


def _gather_update(x: Array, update: Array, *starts: Array) -> Array:
    """`dynamic_update_slice` as one Gather per axis. jax2onnx would scatter each element."""
    axis = next((i for i in range(x.ndim) if x.shape[i] != update.shape[i]), None)
    if axis is None:
        return update
    length, size = x.shape[axis], update.shape[axis]
    slice_sizes = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    if slice_sizes != update.shape:
        x_slice = _clamp_dynamic_slice(x, *starts, slice_sizes=slice_sizes)
        update = _gather_update(x_slice, update, *starts)
    index = lax.iota(jnp.int32, length)
    offset = index - _clamp_index(starts[axis], length - size)
    index = lax.select((offset >= 0) & (offset < size), offset + length, index)
    return _take_in_bounds(lax.concatenate([x, update], axis), index, axis)


def _gather_rows(
    x: Array, indices: Array, numbers: lax.GatherDimensionNumbers, slice_sizes: Sequence[int]
) -> Array:
    """An in-bounds `gather`, as a lookup of rows in a matrix if it takes no partial slices."""
    batch_shape, row_axes = indices.shape[:-1], [*numbers.operand_batching_dims]
    coordinates = [
        lax.broadcasted_iota(jnp.int32, batch_shape, axis)
        for axis in numbers.start_indices_batching_dims
    ]
    for i, axis in enumerate(numbers.start_index_map):
        if slice_sizes[axis] == 1:
            row_axes.append(axis)
            coordinates.append(lax.index_in_dim(indices, i, -1, keepdims=False))
    column_axes = [axis for axis in range(x.ndim) if axis not in row_axes]
    if not coordinates or any(slice_sizes[axis] != x.shape[axis] for axis in column_axes):
        return lax.gather(x, indices, numbers, slice_sizes, mode="promise_in_bounds")
    rows = coordinates[0]
    for axis, coordinate in zip(row_axes[1:], coordinates[1:], strict=True):
        rows = rows * x.shape[axis] + coordinate
    matrix_shape = [math.prod(x.shape[i] for i in axes) for axes in (row_axes, column_axes)]
    matrix = lax.reshape(lax.transpose(x, row_axes + column_axes), matrix_shape)
    dropped_axes = *numbers.operand_batching_dims, *numbers.collapsed_slice_dims
    offset_shape = [size for axis, size in enumerate(slice_sizes) if axis not in dropped_axes]
    result = _take_in_bounds(matrix, rows.ravel(), 0).reshape((*batch_shape, *offset_shape))
    return jnp.moveaxis(result, tuple(range(len(batch_shape), result.ndim)), numbers.offset_dims)


def _clamp_gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    """Clamps `indices` in every mode, because ONNX fails on an index that is out of bounds."""
    columns = [
        _clamp_index(
            lax.slice_in_dim(indices, i, i + 1, axis=-1), x.shape[axis] - slice_sizes[axis]
        )
        for i, axis in enumerate(dimension_numbers.start_index_map)
    ]
    clamped = lax.concatenate(columns, indices.ndim - 1) if columns else indices
    result = _gather_rows(jnp.asarray(x), clamped, dimension_numbers, slice_sizes)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    batch_axes = [i for i in range(result.ndim) if i not in dimension_numbers.offset_dims]
    is_in_bounds = lax.broadcast_in_dim((clamped == indices).all(-1), result.shape, batch_axes)
    filled = lax.full_like(result, fill_value)
    widened = _widen_select(is_in_bounds, filled, result)
    return lax.select_n(is_in_bounds, filled, result) if widened is None else widened


# By primitive name. A rule that returns None leaves its equation unchanged.
_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _reshape_broadcast,
    "cond": _nest_branches,
    "cummax": _scan_maximum,
    "dot_general": _flatten_matmul,
    "dynamic_slice": _clamp_dynamic_slice,
    "dynamic_update_slice": _gather_update,
    "gather": _clamp_gather,
    "le_to": functools.partial(_compare_integers, lax.le),
    "lt_to": functools.partial(_compare_integers, lax.lt),
    "select_n": _widen_select,
}
