"""TPUs, through Pallas. The grid is sequential, and prefetched tables select each step's tiles."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from longseq.errors import require
from longseq.kernels.fused.block_index import BlockSparseIndex, TileLayout
from longseq.kernels.fused.flash import KernelBody, Operands, count_query_heads
from longseq.kernels.pattern import Pattern
from longseq.kernels.xla_tiling import BatchHeadSlice, map_batch_heads

_SUBLANE_COUNT, _MAX_TILE_SIZE = 16, 256
# A grid step has a fixed cost, so it processes several inner tiles: a full BigBird row.
_MAX_TILES_PER_STEP, _KEYS_PER_STEP = 8, 512
# Scalar memory, 1 MiB since v4, holds the tables of all heads in a call.
_TABLE_SIZE_PER_CALL, _MAX_TABLE_SIZE = 2**15, 3 * 2**16


@dataclasses.dataclass(frozen=True)
class _MosaicTpuOps:
    """Outer statistics are laid out as [tile, C], and inner ones as [C, tile]."""

    labels: Any = None
    label_count: int = 0

    def dot_qk(self, outer: Any, inner: Any) -> Array:
        return jnp.einsum("QD,KD->QK", outer[...], inner[...], preferred_element_type=jnp.float32)

    def dot_pv(
        self, accumulators: Sequence[Array], probs: Sequence[Array], inner: Sequence[Any]
    ) -> list[Array]:
        return [
            x + jnp.dot(a.astype(b.dtype), b[...], preferred_element_type=jnp.float32)
            for x, a, b in zip(accumulators, probs, inner, strict=True)
        ]

    def reduce_rows(self, reduction: Callable[..., Array], x: Array) -> Array:
        return reduction(x, axis=1, keepdims=True)

    def broadcast_rows(self, row_values: Array, like: Array) -> Array:
        return jnp.broadcast_to(row_values, like.shape)

    def load_stat(self, ref: Any, index: int | Array, is_outer: bool, like: Array) -> Array:
        values = ref[:, index : index + 1] if is_outer else ref[index : index + 1]
        return jnp.broadcast_to(values, like.shape)

    def count_stats(self, ref: Any, is_outer: bool) -> int:
        return ref.shape[int(is_outer)]

    def apply_if_masked(self, function: Callable[[Array], Array], scores: Array) -> Array:
        return function(scores)

    def load_labels(self) -> Array:
        return self.labels[...].astype(jnp.int32)

    def scan_labels(self, body: Callable[[Any, Array], Array], carry: Array) -> Array:
        # Unrolled, since a slice along the lanes needs a static index.
        for label in range(self.label_count):
            carry = body(label, carry)
        return carry


class _Schedule(NamedTuple):
    """Each grid step's outer tile and range of entries. Surplus steps stay on the last tile."""

    outer_tiles: Int[Array, "steps"]
    start: Int[Array, "steps"]
    stop: Int[Array, "steps"]
    inner_tiles: Int[Array, "entries"]
    label_tiles: Int[Array, "entries"] | None


def _schedule_rows(
    start: Array, stop: Array, tiles_per_step: int, step_count: int
) -> tuple[Array, Array, Array]:
    steps_per_row = jnp.maximum(-((start - stop) // tiles_per_step), 1)
    step, first_steps = jnp.arange(step_count), steps_per_row.cumsum() - steps_per_row
    rows = jnp.searchsorted(first_steps, step, "right") - 1
    offsets = (step - first_steps[rows]) * tiles_per_step
    return rows, jnp.minimum(start[rows] + offsets, stop[rows]), stop[rows]


@dataclasses.dataclass(frozen=True)
class Tpu:
    interpret: bool = False
    feature_multiple = 1

    def get_tile_layout(self, pattern: Pattern, max_length: int) -> TileLayout:
        block_size = max_length if pattern.table is None else pattern.block_size
        tile_size = min(block_size + -block_size % _SUBLANE_COUNT, _MAX_TILE_SIZE)
        return TileLayout(tile_size, tile_size if pattern.table is None else block_size)

    def launch_kernel(
        self,
        body: KernelBody,
        tile_size: int,
        index: BlockSparseIndex,
        outer: Operands,
        inner: Operands,
    ) -> list[Array]:
        like, labels = outer.tensors[0], index.labels
        row_count, entry_count = index.ranges.start.shape[2], index.inner_tiles.shape[2]
        tiles_per_step = min(_MAX_TILES_PER_STEP, _KEYS_PER_STEP // tile_size, entry_count)
        # Without a block table, all rows and examples share one list of inner tiles.
        is_shared = index.inner_tiles.shape == (1, 1, inner.tensors[0].shape[1] // tile_size)
        step_count = row_count + entry_count * (row_count if is_shared else 1) // tiles_per_step
        table_size = 3 * step_count + entry_count * (1 if labels is None else 2)
        message = f"'tpu' cannot hold the tables of this pattern at {like.shape[1]:,} tokens"
        message += f" ({table_size:,} entries; the maximum is {_MAX_TABLE_SIZE:,})"
        require(table_size <= _MAX_TABLE_SIZE, "backend", f"{message}. 'xla' runs anywhere")
        # Label tiles are shared by the heads, so they are indexed across the whole batch.
        label_tiles = label_ids = None
        if labels is not None:
            label_tiles = labels.tiles.reshape(-1, tile_size, tile_size)
            label_ids = labels.tile_ids + entry_count * jnp.arange(len(like))[:, None, None]

        def launch_group(group: BatchHeadSlice) -> list[Array]:
            def read_tiles(operands: Operands) -> Operands:
                """Returns [G, N, tile, C] arrays."""
                stats = operands.mask[:, None], *operands[2:]
                stats = jax.tree.map(lambda x: jnp.moveaxis(x, 3, 1), stats)
                arrays = jax.tree.map(group.read, Operands(operands.tensors, *stats))
                return jax.tree.map(lambda x: x.reshape(len(x), -1, tile_size, x.shape[2]), arrays)

            tables = *index.ranges[:2], index.inner_tiles, label_ids
            start, stop, *entries = jax.tree.map(lambda x: group.read(x.mT), tables)
            steps = jax.vmap(_schedule_rows, (0, 0, None, None))
            schedule = _Schedule(*steps(start, stop, tiles_per_step, step_count), *entries)
            operands = read_tiles(outer), read_tiles(inner)
            return self._call_pallas(body, tiles_per_step, schedule, label_tiles, *operands)

        shape = *like.shape[:2], count_query_heads(outer, inner)
        outputs = [
            lax.full_like(like, 0, dtype, (*shape, dim))
            for dim, dtype in body.get_output_types(like.dtype)
        ]
        outputs += [lax.full_like(like, 0, jnp.float32, shape)] * body.returns_lse
        outputs = map_batch_heads(launch_group, outputs, _TABLE_SIZE_PER_CALL // table_size)
        return [x.mT if x.ndim == 3 else x for x in outputs]

    def _call_pallas(
        self,
        body: KernelBody,
        tiles_per_step: int,
        schedule: _Schedule,
        label_tiles: Array | None,
        outer: Operands,
        inner: Operands,
    ) -> list[Array]:
        like, entry_count = outer.tensors[0], schedule.inner_tiles.shape[1]
        (group_size, step_count), tile_size = schedule.outer_tiles.shape, like.shape[2]
        inner = Operands(inner.tensors, *jax.tree.map(lambda x: x.mT, inner[1:]))

        def find_outer_tile(pair: Array, step: Array, tables: _Schedule) -> tuple:
            return pair, tables.outer_tiles[pair * step_count + step], 0, 0

        def find_entry(slot: int, pair: Array, step: Array, tables: _Schedule) -> Array:
            start, stop = (x[pair * step_count + step] for x in (tables.start, tables.stop))
            return pair * entry_count + jnp.maximum(jnp.minimum(start + slot, stop - 1), 0)

        def find_inner_tile(slot: int, pair: Array, step: Array, tables: _Schedule) -> tuple:
            tile = tables.inner_tiles[find_entry(slot, pair, step, tables)]
            return pair, jnp.minimum(tile, inner.tensors[0].shape[1] - 1), 0, 0

        def find_label_tile(slot: int, pair: Array, step: Array, tables: Any) -> tuple:
            return tables.label_tiles[find_entry(slot, pair, step, tables)], 0, 0

        def make_specs(arrays: Any, index_map: Callable[..., tuple]) -> Any:
            return jax.tree.map(
                lambda x: pl.BlockSpec((*[None] * (x.ndim - 2), *x.shape[-2:]), index_map), arrays
            )

        types = body.get_output_types(like.dtype) + [(1, jnp.float32)] * body.returns_lse
        outputs = [
            like.aval.update(shape=(*like.shape[:3], dim), dtype=jnp.dtype(dtype))
            for dim, dtype in types
        ]
        slot_specs = [
            (
                make_specs(inner, functools.partial(find_inner_tile, slot)),
                make_specs(label_tiles, functools.partial(find_label_tile, slot)),
            )
            for slot in range(tiles_per_step)
        ]
        state_dims = [*body.output_dims, *[1] * len(body.initial_row_state)]
        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(group_size, step_count),
            in_specs=[make_specs(outer, find_outer_tile), slot_specs],
            out_specs=[make_specs(outputs, find_outer_tile)],
            scratch_shapes=[[pltpu.VMEM((tile_size, dim), jnp.float32) for dim in state_dims]],
        )
        (results,) = pl.pallas_call(
            functools.partial(_run_grid_step, body),
            out_shape=[outputs],
            grid_spec=grid,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
            interpret=self.interpret,
        )(jax.tree.map(jnp.ravel, schedule), outer, [(inner, label_tiles)] * tiles_per_step)
        tensors, lses = results[: len(body.output_dims)], results[len(body.output_dims) :]
        tensors = [x.reshape(group_size, -1, x.shape[3]) for x in tensors]
        return tensors + [x.reshape(group_size, -1) for x in lses]


def _run_grid_step(body: KernelBody, *refs: Any) -> None:
    schedule, outer, slots, outputs, state = refs
    step = pl.program_id(1)
    index = pl.program_id(0) * pl.num_programs(1) + step
    start, stop, outer_tiles = schedule.start[index], schedule.stop[index], schedule.outer_tiles

    def store(refs: list[Any], values: Sequence[Any]) -> None:
        for ref, x in zip(refs, values, strict=True):
            ref[...] = jnp.broadcast_to(x, ref.shape).astype(ref.dtype)

    def accumulate_slot(inner: Operands, labels: Any) -> None:
        ops = _MosaicTpuOps()
        if labels is not None:
            is_query_outer = outer.label_logits is not None
            logits = (outer if is_query_outer else inner).label_logits
            ops = _MosaicTpuOps(labels, ops.count_stats(logits, is_query_outer))
        store(state, body.accumulate_tile(ops, [x[...] for x in state], outer, inner))

    @pl.when((step == 0) | (outer_tiles[index] != outer_tiles[jnp.maximum(index - 1, 0)]))
    def _initialize_state() -> None:
        store(state, (*[0.0] * len(body.output_dims), *body.initial_row_state))

    for slot, slot_refs in enumerate(slots):
        pl.when(start + slot < stop)(functools.partial(accumulate_slot, *slot_refs))

    @pl.when(start + len(slots) >= stop)
    def _store_outputs() -> None:
        store(outputs, body.finalize_state(_MosaicTpuOps(), [x[...] for x in state]))
