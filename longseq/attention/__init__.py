"""Attention schemes as pure functions, for use in any JAX model under jit, grad and vmap."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from longseq import hardware, kernels
from longseq.array_ops import repeat_heads
from longseq.attention.base import (
    PER_EXAMPLE_INPUTS,
    AttentionContext,
    Dense,
    Scheme,
)
from longseq.attention.bigbird import BigBird
from longseq.attention.cluster_former import ClusterFormer
from longseq.attention.combiner import Combiner
from longseq.attention.etc import ETC
from longseq.attention.probe import AttentionProbe
from longseq.attention.routing import SortPermutation
from longseq.attention.segments import align_segments, find_segments
from longseq.attention.sliding_window import SlidingWindow
from longseq.errors import require, require_choice
from longseq.kernels.self_check import choose_backend

__all__ = [
    "ETC",
    "SCHEMES",
    "BigBird",
    "ClusterFormer",
    "Combiner",
    "Dense",
    "Scheme",
    "SlidingWindow",
    "attend",
]

_BATCH_AXIS_NAME = re.compile(r"(?i)data|batch|replica|dp$")

SCHEMES: dict[str, type[Scheme]] = {
    scheme.name: scheme for scheme in (Dense, BigBird, Combiner, ClusterFormer, ETC, SlidingWindow)
}


def attend(
    q: Float[Array, "B L H D"],
    k: Float[Array, "B L H_kv D"],
    v: Float[Array, "B L H_kv D"],
    scheme: Scheme,
    *,
    mask: Bool[Array, "B L"] | None = None,
    segment_ids: Int[Array, "B L"] | None = None,
    causal: bool = False,
    backend: str = "auto",
    layer: int | Array = 0,
    num_layers: int | None = None,
    head_axes: tuple[str, ...] | None = None,
    **inputs: Array,
) -> Float[Array, "B L H D"]:
    """Self-attention under `scheme`, with logits scaled by 1 / sqrt(D).

    Args:
      k, v: H_kv must divide H. Query head h reads their head h // (H / H_kv).
      mask: False for padding, which is masked as a key and has output 0. Patterns count
        positions from a document's first non-padding token.
      segment_ids: each run of equal ids is a document, which gets the result that it would get
        alone. Dense, SlidingWindow and BigBird support it.
      causal: masks keys after the query position.
      backend: "auto" for the fastest that passes a check on this device; or "xla", "gpu", "cudnn",
        "tpu", or "reference", which takes quadratic memory.
      layer: the layer index, which seeds random blocks. If it is traced, as in a scan over
        layers, pass `num_layers` too.
      head_axes: inside `jax.shard_map`, the mesh axes that split the heads, or () for none.
      inputs: scheme-specific arrays, such as `centroids`; see `Scheme.get_input_shapes`.
    """
    require(q.ndim == 4 and q.size, "q", f"must be a non-empty [B, L, H, D] array, got {q.shape}")
    require(
        jnp.issubdtype(q.dtype, jnp.floating),
        "q",
        f"must have a floating-point dtype, got {q.dtype}",
    )
    divisors = (count for count in range(1, q.shape[2] + 1) if q.shape[2] % count == 0)
    require(
        k.shape in [(*q.shape[:2], count, q.shape[3]) for count in divisors],
        "k",
        f"must have the shape of q, {q.shape}, or a divisor of its head count; got {k.shape}",
    )
    require(
        v.shape[:-1] == k.shape[:-1], "v", f"must match k, {k.shape}, in [B, L, H]; got {v.shape}"
    )
    if mask is not None:
        require(mask.shape == q.shape[:2], "mask", f"must be {q.shape[:2]}, got {mask.shape}")
        # Casting an additive mask of 0 and -inf to bool would invert it.
        require(
            not jnp.issubdtype(mask.dtype, jnp.floating),
            "mask",
            f"must be boolean or integer 0/1, got {mask.dtype}",
        )
    require(isinstance(scheme, Scheme), "scheme", f"must be an instance of Scheme, got {scheme!r}")
    if segment_ids is not None:
        require(
            segment_ids.shape == q.shape[:2] and jnp.issubdtype(segment_ids.dtype, jnp.integer),
            "segment_ids",
            f"must be integers of shape {q.shape[:2]}, got {segment_ids.dtype} {segment_ids.shape}",
        )
        message = f"is not supported by {scheme.name!r}. Pass one document in each sequence"
        require(scheme.segment_alignment, "segment_ids", message)
    if causal:
        scheme.check_causal()
    if not isinstance(layer, jax.core.Tracer):
        num_layers = int(layer) + 1 if num_layers is None else num_layers
        in_range = 0 <= int(layer) < num_layers
        require(
            in_range, "layer", f"must be at least 0 and below num_layers={num_layers}, got {layer}"
        )
    require(num_layers is not None, "num_layers", "is required when layer is traced")
    _check_inputs(inputs, scheme.get_input_shapes(*q.shape))
    require_choice("backend", backend, ["auto", *kernels.BACKENDS])
    if backend == "auto":
        backend = _choose_auto_backend(
            q, k, v, scheme, causal, mask is not None, segment_ids is not None
        )
    if head_axes is None and scheme.depends_on_head_index:
        _require_unsplit_heads(q, mask)
    options = scheme, causal, kernels.Backend(backend), num_layers, tuple(head_axes or ())
    return _attend(q, k, v, mask, segment_ids, layer, inputs, *options)


def _require_unsplit_heads(q: Array, mask: Array | None) -> None:
    """Raises if a manual mesh axis may shard the heads.

    An axis over which `mask` varies shards the batch, because `mask` has no head dimension.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_tracked = kernels.backend.is_checking_vma()
    axes = set(jax.typeof(q).mat.varying if is_tracked else mesh.manual_axes)
    axes -= set() if mask is None else set(jax.typeof(mask).mat.varying)
    ambiguous_axes = sorted(
        x for x in axes if mesh.shape[x] > 1 and not _BATCH_AXIS_NAME.search(str(x))
    )
    require(
        not ambiguous_axes,
        "head_axes",
        "must be set, since the pattern depends on the head index. "
        f"Pass head_axes={tuple(ambiguous_axes)} if "
        "those mesh axes split the heads, or head_axes=() if they split the batch",
    )


def _make_alignment(mask: Array, start: int) -> SortPermutation:
    """Returns the rotation of positions >= `start` that removes left padding."""
    positions, length = jnp.arange(mask.shape[1]), mask.shape[1] - start
    # A mask with interior holes selects positions of the array, so it is not shifted.
    run_count = (jnp.diff(mask[:, start:].astype(jnp.int8), axis=1, prepend=0) > 0).sum(1)
    shift = jnp.where(run_count == 1, mask[:, start:].argmax(1), 0)[:, None]
    order, inverse = (
        jnp.where(positions < start, positions, start + (positions - start + x) % length)
        for x in (shift, -shift)
    )
    return SortPermutation(order, order, inverse)


def _choose_auto_backend(
    q: Array, k: Array, v: Array, scheme: Scheme, causal: bool, has_mask: bool, has_segments: bool
) -> str:
    mesh = jax.typeof(q).sharding.mesh
    may_be_partitioned = jax.device_count() > 1 if mesh.empty else mesh.size > 1 and mesh.auto_axes
    if hardware.get_target_device()[0] == "tpu" and may_be_partitioned:
        return "xla"  # XLA cannot partition a TPU kernel outside shard_map.
    dtype, head_dim = jnp.result_type(q, k, v).name, max(q.shape[3], v.shape[3])
    # A `mask` rules out the vendors' dense kernels, as `return_lse` does.
    probe = AttentionProbe(
        scheme, causal, dtype, head_dim, has_mask, k.shape != q.shape, has_segments
    )
    return choose_backend(dtype, head_dim, q.shape[1], (probe,))


def _check_inputs(inputs: dict[str, Array], shapes: dict[str, tuple]) -> None:
    for name, x in inputs.items():
        require(
            name in shapes,
            name,
            f"is not an argument of this scheme, whose inputs are {list(shapes)}",
        )
        sizes = zip(x.shape, shapes[name], strict=False)
        matches = x.ndim == len(shapes[name]) and all(
            expected in (n, None) for n, expected in sizes
        )
        require(matches, name, f"must have the shape {shapes[name]}, got {x.shape}")


@functools.partial(
    jax.jit, static_argnames=("scheme", "causal", "kernel", "num_layers", "head_axes")
)
def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    segment_ids: Array | None,
    layer: Array,
    inputs: dict[str, Array],
    scheme: Scheme,
    causal: bool,
    kernel: kernels.Backend,
    num_layers: int,
    head_axes: tuple[str, ...],
) -> Array:
    def attend_batch(per_token: tuple[Any, ...], layer: Array, inputs: dict) -> Array:
        q, k, v, mask, segment_ids = per_token
        # A caller's `mask` may have padding at any position.
        options: dict[str, Any] = {"right_padded": mask is None, "return_lse": False}
        if head_axes:
            options |= {
                "head_shard_index": jax.lax.axis_index(head_axes),
                "num_head_shards": jax.lax.axis_size(head_axes),
            }
        start = q.shape[1] if mask is None else scheme.get_document_start(q.shape[1])
        mask = jnp.ones((1, q.shape[1]), bool) if mask is None else mask.astype(bool)
        dtype = jnp.result_type(q, k, v)

        def attend_aligned(
            q: Array,
            k: Array,
            v: Array,
            mask: Array,
            inputs: dict,
            segments: kernels.Span | None = None,
        ) -> Array:
            context = AttentionContext(
                kernel, mask, causal, layer, num_layers, inputs, segments=segments, **options
            )
            if not scheme.supports_grouped_queries:
                k, v = (repeat_heads(x, q.shape[2]) for x in (k, v))
            return scheme.attend(q.astype(dtype), k.astype(dtype), v.astype(dtype), context).out

        if segment_ids is not None and (required := scheme.segment_alignment):
            mask = jnp.broadcast_to(mask, segment_ids.shape)
            segments = find_segments(segment_ids, mask)
            if required.block_size == 1 or q.shape[1] <= required.max_unaligned_length:
                return attend_aligned(q, k, v, mask, inputs, segments)
            index, segments = align_segments(segments, required)
            q, k, v, mask = map(index.gather, (q, k, v, mask.astype(jnp.int8)))
            return index.scatter_mean(attend_aligned(q, k, v, mask > 0, inputs, segments))
        if start == q.shape[1]:
            return attend_aligned(q, k, v, mask, inputs)
        _, order, inverse = alignment = _make_alignment(mask, start)
        align, restore = alignment.sort, alignment.unsort
        if kernel.name == "reference":  # Plain gathers also have a forward-mode derivative.
            gather = jax.vmap(lambda order, x: x[order])
            align, restore = functools.partial(gather, order), functools.partial(gather, inverse)
        inputs = scheme.align_inputs(inputs, align, order)
        return restore(attend_aligned(align(q), align(k), align(v), align(mask), inputs))

    sharding, per_token = jax.typeof(q).sharding, (q, k, v, mask, segment_ids)
    if not sharding.mesh.explicit_axes:
        return attend_batch(per_token, layer, inputs)
    # Explicit mesh axes do not support the kernel's gathers, so shard only the batch.
    batch = P(sharding.spec[0])
    specs = {name: batch if name in PER_EXAMPLE_INPUTS else P() for name in inputs}
    sharded_attend = jax.shard_map(
        attend_batch,
        mesh=sharding.mesh,
        in_specs=(batch, P(), specs),
        out_specs=batch,
        axis_names=set(sharding.mesh.explicit_axes),
        check_vma=False,
    )
    per_token = jax.reshard(per_token, sharding.update(spec=batch))
    inputs = {name: jax.reshard(x, sharding.update(spec=specs[name])) for name, x in inputs.items()}
    return jax.reshard(sharded_attend(per_token, layer, inputs), sharding)
