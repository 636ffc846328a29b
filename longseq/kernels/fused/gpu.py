"""NVIDIA GPUs, through Mosaic GPU. One warpgroup computes one outer tile, with double buffering.

Copies use TMA from Hopper on, and cp.async before it. Matmuls use wgmma on Hopper, else mma.sync.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from longseq.array_ops import pad_to_multiple
from longseq.kernels.fused import GPU_TILE_SIZE as TILE_SIZE
from longseq.kernels.fused import split_kv
from longseq.kernels.fused.block_index import BlockSparseIndex, LabelTiles, TileLayout
from longseq.kernels.fused.flash import KernelBody, Operands, count_query_heads
from longseq.kernels.pattern import Pattern

# Types are checked against the oldest JAX that longseq supports, which lacks parts of this API.
plgpu: Any = mosaic_gpu

_STAGE_COUNT = 2
_SWIZZLE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Gpu:
    """`architecture` is the major compute capability: 8 for Ampere and Ada, 9 for Hopper."""

    architecture: int
    interpret: bool = False
    feature_multiple = _SWIZZLE_BYTES // 2

    @property
    def has_tma(self) -> bool:
        return self.architecture >= 9

    @property
    def has_wgmma(self) -> bool:
        return self.architecture == 9

    @property
    def accumulator_layout(self) -> Any:
        return plgpu.Layout.WGMMA if self.has_wgmma else plgpu.Layout.MMA_ACC(jnp.bfloat16)

    def get_tile_layout(self, pattern: Pattern, max_length: int) -> TileLayout:
        return TileLayout(TILE_SIZE, TILE_SIZE if pattern.table is None else pattern.block_size)

    def launch_kernel(
        self,
        body: KernelBody,
        tile_size: int,
        index: BlockSparseIndex,
        outer: Operands,
        inner: Operands,
    ) -> list[Array]:
        batch_size, length = outer.tensors[0].shape[:2]
        head_count = count_query_heads(outer, inner)
        items = split_kv.split_rows(index.ranges, batch_size, head_count)
        item_count = items.outer_tiles.shape[2]
        split_count, input_dtype = item_count - length // TILE_SIZE, outer.tensors[0].dtype

        def get_output_types(length: int) -> list[Any]:
            shape, types = (batch_size, length, head_count), body.get_output_types(input_dtype)
            lse = jax.ShapeDtypeStruct((batch_size, head_count, length), jnp.float32)
            tensors = [jax.ShapeDtypeStruct((*shape, dim), dtype) for dim, dtype in types]
            return tensors + [lse] * body.returns_lse

        outer, inner = map(_split_stats_into_tiles, (outer, inner))
        outputs, splits = plgpu.kernel(
            functools.partial(_run_work_item, self, body, split_count),
            out_type=[
                get_output_types(length),
                get_output_types(split_count * TILE_SIZE) if split_count else [],
            ],
            scratch_types=[
                self._allocate_buffers(outer, 1),
                self._allocate_buffers(inner, _STAGE_COUNT),
                _allocate_staging(body, outer.tensors),
            ],
            grid=(batch_size * item_count * head_count,),
            grid_names=("work_item",),
            kernel_name=f"attention_{type(body).__name__}",
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=plgpu.InterpretGPUParams() if self.interpret else None,
        )(items, index.inner_tiles, index.labels, _flatten_heads(outer), _flatten_heads(inner))
        # Inside shard_map, the outputs must vary over the same mesh axes as the inputs.
        axes = {axis for x in jax.tree.leaves((outer, inner)) for axis in jax.typeof(x).mat.varying}
        outputs, splits = lax.pcast((outputs, splits), tuple(axes), to="varying")
        if not split_count:
            return outputs

        def transpose_lse(arrays: list[Array]) -> list[Array]:
            return [x.mT if x.ndim == 3 else x for x in arrays]

        split_tiles = items.outer_tiles[..., :split_count]
        outputs, splits = map(transpose_lse, (outputs, splits))
        return transpose_lse(split_kv.combine_splits(outputs, splits, split_tiles, TILE_SIZE))

    def _allocate_buffers(self, operands: Operands, stage_count: int) -> tuple[Operands, Any]:
        """Shared memory for `stage_count` tiles, and their barriers. Masks are not buffered."""
        tensors = [
            _allocate_matrix((stage_count, TILE_SIZE, x.shape[3]), x.dtype)
            for x in operands.tensors
        ]
        stats = jax.tree.map(
            lambda x: plgpu.SMEM((stage_count, *x.shape[3:]), x.dtype), operands[2:]
        )
        buffers = Operands(tensors, None, *stats)
        copy_count = len(jax.tree.leaves(operands._replace(mask=None)))
        barriers = plgpu.Barrier(num_arrivals=copy_count, num_barriers=stage_count)
        return buffers, barriers if self.has_tma else None


def _flatten_heads(operands: Operands) -> Operands:
    """To [B, L, H * D], since cp.async copies only the last two axes."""
    return operands._replace(tensors=[x.reshape(*x.shape[:2], -1) for x in operands.tensors])


def _split_stats_into_tiles(operands: Operands) -> Operands:
    """From [B, H, C, L] to [B, H, N, C, tile], with an even C: a copy needs 128 elements."""

    def split(x: Array) -> Array:
        x = pad_to_multiple(x, 2, axis=2)
        return x.reshape(*x.shape[:3], -1, TILE_SIZE).swapaxes(2, 3)

    return Operands(*operands[:2], *jax.tree.map(split, operands[2:]))


@dataclasses.dataclass(frozen=True)
class _MosaicGpuOps:
    """`labels` holds a reference to the pair's tile of labels, and scalars for their range."""

    gpu: Gpu
    is_masked: Array | None = None
    labels: LabelTiles | None = None

    def dot_qk(self, outer: Any, inner: Any) -> Array:
        shape, transposed = (TILE_SIZE, TILE_SIZE), inner.transpose((1, 0))
        if not self.gpu.has_wgmma:
            return _mma(self.fill_accumulator(shape, 0.0), outer, transposed)

        def multiply(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, outer, transposed)
            return accumulator[...]

        return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

    def dot_pv(
        self, accumulators: Sequence[Array], probs: Sequence[Array], inner: Sequence[Any]
    ) -> list[Array]:
        pairs = [(a.astype(b.dtype), b) for a, b in zip(probs, inner, strict=True)]
        terms = zip(accumulators, pairs, strict=True)
        if self.gpu.interpret:  # The interpreter has no wgmma with a register operand.
            return [x + jnp.dot(a, b[...], preferred_element_type=x.dtype) for x, (a, b) in terms]
        if not self.gpu.has_wgmma:
            return _mma_through_smem(accumulators, pairs)

        def multiply(refs: list[Any]) -> None:
            for ref, pair in zip(refs, pairs, strict=True):
                plgpu.wgmma(ref, *pair)

        return pl.run_state(multiply)([plgpu.ACC.init(x) for x in accumulators])

    def fill_accumulator(self, shape: tuple[int, ...], value: float) -> Array:
        layout = self.gpu.accumulator_layout
        layout = layout if len(shape) == 2 else layout.reduce(1)
        return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)

    def reduce_rows(self, reduction: Callable[..., Array], x: Array) -> Array:
        return reduction(x, axis=1)

    def broadcast_rows(self, row_values: Array, like: Array) -> Array:
        return lax.broadcast_in_dim(row_values, like.shape, [0])

    def load_stat(self, ref: Any, index: int | Array, is_outer: bool, like: Array) -> Array:
        axis = 0 if is_outer else 1
        layout = self.gpu.accumulator_layout.reduce(1 - axis)
        values = plgpu.load(ref.at[index], layout=layout, optimized=False)
        return lax.broadcast_in_dim(values, like.shape, [axis])

    def count_stats(self, ref: Any, is_outer: bool) -> int:
        return ref.shape[0]

    def apply_if_masked(self, function: Callable[[Array], Array], scores: Array) -> Array:
        return lax.cond(self.is_masked, function, lambda x: x, scores)

    def load_labels(self) -> Array:
        assert self.labels is not None
        labels = plgpu.load(self.labels.tiles, layout=self.gpu.accumulator_layout, optimized=False)
        return labels.astype(jnp.int32)

    def scan_labels(self, body: Callable[[Any, Array], Array], carry: Array) -> Array:
        assert self.labels is not None
        return lax.fori_loop(self.labels.start, self.labels.stop, body, carry)


def _mma(accumulator: Array, left_ref: Any, right_ref: Any) -> Array:
    left = plgpu.load(left_ref, layout=plgpu.Layout.MMA_LHS(left_ref.dtype))
    right = plgpu.load(right_ref, layout=plgpu.Layout.MMA_RHS(right_ref.dtype))
    return plgpu.mma(accumulator, left, right)


def _mma_through_smem(accumulators: Sequence[Array], pairs: list[tuple[Array, Any]]) -> list[Array]:
    """Mosaic cannot convert an accumulator's layout to a left operand's in registers."""
    lefts, right_refs = zip(*pairs, strict=True)

    def multiply(*left_refs: Any) -> list[Array]:
        for ref, left in zip(left_refs, lefts, strict=True):
            ref[...] = left
        return list(map(_mma, accumulators, left_refs, right_refs))

    return pl.run_scoped(multiply, *(_allocate_matrix(x.shape, x.dtype) for x in lefts))


@dataclasses.dataclass(frozen=True)
class _TileLoader:
    """Copies tiles of one (example, head) of `operands` to the stages of `buffers`."""

    example: Array
    head: Array
    head_count: int
    operands: Operands
    buffers: Operands
    barriers: Any

    def start_copy(self, tile: Array, stage: int | Array) -> None:
        def select_tile(x: Any, buffer: Any) -> Any:
            head_dim = buffer.shape[2]
            heads_per_kv = self.head_count * head_dim // x.shape[2]
            head = self.head if heads_per_kv == 1 else lax.div(self.head, heads_per_kv)
            return x.at[self.example, _get_rows(tile), pl.ds(head * head_dim, head_dim)]

        tensors = list(map(select_tile, self.operands.tensors, self.buffers.tensors))
        stats = [x.at[self.example, self.head, tile] for x in self.operands[2:] if x is not None]
        buffers = [x for x in (*self.buffers.tensors, *self.buffers[2:]) if x is not None]
        for source, buffer in zip(tensors + stats, buffers, strict=True):
            if self.barriers is None:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], oob_mode=in_bounds)
            else:
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.barriers.at[stage])

    def wait_for_tile(self, tile: Array, stage: int | Array) -> Operands:
        if self.barriers is None:
            plgpu.wait_gmem_to_smem(0)
        else:
            plgpu.barrier_wait(self.barriers.at[stage])
        mask = self.operands.mask.at[self.example, :, _get_rows(tile)]
        stats = (None if x is None else x.at[stage] for x in self.buffers[2:])
        return Operands([x.at[stage] for x in self.buffers.tensors], mask, *stats)


def _store_with_tma(buffers: list[Any], targets: list[Any]) -> None:
    plgpu.commit_smem()
    for buffer, target in zip(buffers, targets, strict=True):
        plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0)


def _store_from_registers(buffers: list[Any], targets: list[Any]) -> None:
    """Reloads each buffer in a layout whose stores are coalesced."""
    for buffer, target in zip(buffers, targets, strict=True):
        layout = plgpu.Layout.WGMMA.reduce(1)
        if buffer.ndim == 2:
            layout = plgpu.Layout.SMEM_GMEM_COPY(buffer.shape, buffer.dtype, _SWIZZLE_BYTES)
        target[...] = plgpu.load(buffer, layout=layout, optimized=False)


def _allocate_matrix(shape: tuple[int, ...], dtype: Any) -> Any:
    tiling = plgpu.TilingTransform((8, _SWIZZLE_BYTES // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(_SWIZZLE_BYTES)))


def _allocate_staging(body: KernelBody, outer: Sequence[Array]) -> list[Any]:
    """A buffer for each output, or None for one that has the type of its outer tensor."""
    outer_types = dict(enumerate((x.shape[3], x.dtype) for x in outer))
    buffers = [
        None if outer_types.get(n) == (dim, dtype) else _allocate_matrix((TILE_SIZE, dim), dtype)
        for n, (dim, dtype) in enumerate(body.get_output_types(outer[0].dtype))
    ]
    return buffers + [plgpu.SMEM((TILE_SIZE,), jnp.float32)] * body.returns_lse


def _get_rows(tile: Array) -> Any:
    return pl.ds(tile * TILE_SIZE, TILE_SIZE)


def _run_work_item(gpu: Gpu, body: KernelBody, split_count: int, *refs: Any) -> None:
    items, inner_tiles, labels, outer, inner, outputs, splits, *buffers = refs
    outer_buffers, inner_buffers, staging = buffers
    _, head_count, item_count = items.outer_tiles.shape
    # The head varies fastest, since heads are adjacent in memory.
    program_id = lax.axis_index("work_item")
    head, quotient = lax.rem(program_id, head_count), lax.div(program_id, head_count)
    item, example = lax.rem(quotient, item_count), lax.div(quotient, item_count)

    def load_index(ref: Any, position: Array) -> Array:
        return ref[example if ref.shape[0] > 1 else 0, head if ref.shape[1] > 1 else 0, position]

    outer_tile = load_index(items.outer_tiles, item)
    start, stop, full_start, full_stop = (load_index(x, item) for x in items.ranges)
    outer_loader = _TileLoader(example, head, head_count, outer, *outer_buffers)
    inner_loader = _TileLoader(example, head, head_count, inner, *inner_buffers)

    def prefetch(entry: Array) -> None:
        @pl.when(entry < stop)
        def _() -> None:
            inner_loader.start_copy(load_index(inner_tiles, entry), get_stage(entry))

    def get_stage(entry: Array) -> Array:
        return lax.rem(entry - start, _STAGE_COUNT)

    def accumulate_entry(entry: Array, state: list[Array]) -> list[Array]:
        ops = _MosaicGpuOps(gpu, (entry < full_start) | (entry >= full_stop))
        if labels is not None:
            tile_id, *label_range = (load_index(x, entry) for x in labels[1:])
            entry_labels = LabelTiles(labels.tiles.at[example, tile_id], tile_id, *label_range)
            ops = dataclasses.replace(ops, labels=entry_labels)
        inner_refs = inner_loader.wait_for_tile(load_index(inner_tiles, entry), get_stage(entry))
        if not gpu.has_tma:  # That wait covers all copies in flight, so the next one follows it.
            prefetch(entry + 1)
        state = body.accumulate_tile(ops, state, outer_refs, inner_refs)
        if gpu.has_tma:
            plgpu.commit_smem()  # This stage's reads must end before TMA overwrites it.
            prefetch(entry + _STAGE_COUNT)
        return state

    outer_loader.start_copy(outer_tile, 0)
    for offset in range(_STAGE_COUNT if gpu.has_tma else 1):
        prefetch(start + offset)
    outer_refs = outer_loader.wait_for_tile(outer_tile, 0)
    ops = _MosaicGpuOps(gpu)
    state = [ops.fill_accumulator((TILE_SIZE, dim), 0.0) for dim in body.output_dims]
    state += [ops.fill_accumulator((TILE_SIZE,), x) for x in body.initial_row_state]
    results = body.finalize_state(ops, lax.fori_loop(start, stop, accumulate_entry, state))

    # An output is staged in the outer tile's buffer, unless `staging` has one for it.
    staging = [outer_refs.tensors[n] if x is None else x for n, x in enumerate(staging)]
    for buffer, x in zip(staging, results, strict=True):
        buffer[...] = x.astype(buffer.dtype)

    def store_results(refs: list[Any], tile: Array) -> None:
        rows = _get_rows(tile)
        targets = [
            x.at[(example, rows, head) if x.ndim == 4 else (example, head, rows)] for x in refs
        ]
        (_store_with_tma if gpu.has_tma else _store_from_registers)(staging, targets)

    pl.when(item >= split_count)(lambda: store_results(outputs, outer_tile))
    if split_count:
        pl.when(item < split_count)(lambda: store_results(splits, item))
