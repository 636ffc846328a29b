"""Array operations shared by the Combiner plans: blocking, masked attention and max pooling.

`map_heads` runs a plan on groups of (example, head) pairs and rematerializes it in the backward
pass, so intermediates fit in the CPU cache and only the inputs are saved as residuals.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from longseq import hardware
from longseq.array_ops import repeat_heads, sum_head_groups
from longseq.attention.local import split_into_blocks
from longseq.kernels import MASK_VALUE, AttentionOutput, Backend, Pattern, Span
from longseq.kernels.cpu import scale_rows
from longseq.kernels.xla_tiling import BatchHeadSlice, map_batch_heads

T = TypeVar("T")


class KeyValues(NamedTuple):
    """Keys and values. `mask` is False for padding and for summaries of empty regions."""

    k: Float[Array, "... K D"]
    v: Float[Array, "... K D"]
    mask: Bool[Array, "... K"]


def to_blocks(arrays: T, block_size: int) -> T:
    """Reshapes [G, L, ...] arrays to [G, N, block_size, ...]."""
    return jax.tree.map(lambda x: split_into_blocks(x, block_size), arrays)


def from_blocks(arrays: T, length: int) -> T:
    return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:])[:, :length], arrays)


def transpose_grid(arrays: T) -> T:
    """Swaps rows and columns."""
    return jax.tree.map(lambda x: x.swapaxes(1, 2), arrays)


def gather_tokens(arrays: T, indices: Int[Array, "G ..."]) -> T:
    """Gathers `indices` along axis 1 of [G, L, ...] arrays."""
    gather = jax.vmap(lambda x, indices: x.at[indices].get(mode="promise_in_bounds"))
    return jax.tree.map(lambda x: gather(x, indices), arrays)


def concatenate_kv(*parts: KeyValues) -> KeyValues:
    """Concatenates `parts` along the key axis of each block."""
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, 2), *parts)


def make_prefix_range(stop: Int[Array, "... Q"]) -> Span:
    return Span(jnp.zeros_like(stop), stop)


def attend_masked(
    q: Float[Array, "... Q D"], keys: KeyValues, edge_mask: ArrayLike = True
) -> AttentionOutput:
    """Dense attention under a [..., Q, K] `edge_mask` that key ranges cannot express."""
    logits = jnp.einsum("...QD,...KD->...QK", q, keys.k, preferred_element_type=jnp.float32)
    logits = jnp.where(
        keys.mask[..., None, :] & edge_mask, logits * q.shape[-1] ** -0.5, MASK_VALUE
    )
    # row_max >= MASK_VALUE / 2, so exp(MASK_VALUE - row_max) is 0 in a fully masked row.
    row_max = jax.lax.stop_gradient(logits.max(-1, initial=MASK_VALUE / 2))
    probs = jnp.exp(logits - row_max[..., None])
    row_sum = probs.sum(-1)
    is_empty = row_sum == 0
    row_sum = jnp.where(is_empty, 1, row_sum)
    out = scale_rows(jnp.einsum("...QK,...KD->...QD", probs, keys.v), 1 / row_sum)
    return AttentionOutput(
        out.astype(q.dtype), jnp.where(is_empty, MASK_VALUE, row_max + jnp.log(row_sum))
    )


@dataclasses.dataclass(frozen=True)
class PlanContext:
    """The static arguments of a plan."""

    kernel: Backend
    causal: bool
    span: int
    summaries: bool
    clusters: int

    def attend(
        self,
        q: Float[Array, "... Q D"],
        keys: KeyValues,
        within: Span | None = None,
        outside: Span | None = None,
        expected_keys_per_query: int | None = None,
    ) -> AttentionOutput:
        """Calls the kernel with the leading axes flattened into the batch."""
        within, outside = jax.tree.map(jnp.atleast_2d, (within, outside))
        key_mask = keys.mask.reshape(-1, keys.mask.shape[-1])
        queries, k, v = (x.reshape(len(key_mask), -1, 1, x.shape[-1]) for x in (q, keys.k, keys.v))
        pattern = Pattern(
            key_mask=key_mask,
            within=within,
            outside=outside,
            expected_keys_per_query=expected_keys_per_query,
        )
        out, lse = self.kernel(queries, k, v, pattern)
        return AttentionOutput(out.reshape(*q.shape[:-1], -1), lse.reshape(q.shape[:-1]))

    def attend_within_block(self, q: Array, tokens: KeyValues) -> AttentionOutput:
        """Computes self-attention within each block, causal if `self.causal`."""
        return self.attend(q, tokens, Span.causal(q.shape[-2]) if self.causal else None)

    def attend_other_blocks(
        self, q: Array, keys: KeyValues, block_index: Array, block_size: int = 1
    ) -> AttentionOutput:
        """Attends to all key blocks except `block_index` or, if causal, to those before it."""
        if self.causal:
            return self.attend(q, keys, within=make_prefix_range(block_index * block_size))
        return self.attend(
            q, keys, outside=Span(block_index * block_size, (block_index + 1) * block_size)
        )


# A vector and its segment id.
_Entry = tuple[Array, Array]


def mask_to_neg_inf(x: Float[Array, "... D"], mask: Bool[Array, "..."]) -> Array:
    return jnp.where(mask[..., None], x, -jnp.inf)


def replace_neg_inf(maxima: Array) -> Array:
    return jnp.where(maxima == -jnp.inf, 0, maxima)


def select_max(a: Array, b: Array) -> Array:
    """Elementwise maximum whose VJP, unlike that of jnp.maximum, saves one bit per element."""
    return jnp.where(b > a, b, a)


def max_pool(x: Float[Array, "... K D"], mask: Bool[Array, "... K"]) -> Float[Array, "... D"]:
    return replace_neg_inf(mask_to_neg_inf(x, mask).max(-2))


def exclusive_cummax(x: Array, axis: int, reverse: bool = False) -> Array:
    """The maximum of all earlier entries, or of all later ones; -inf if there are none.

    A scan, because the gradient of lax.cummax is many times slower.
    """
    x = jnp.moveaxis(x, axis, 0)
    start = lax.full_like(x[0], -jnp.inf)
    _, maxima = lax.scan(lambda carry, x: (select_max(carry, x), carry), start, x, reverse=reverse)
    return jnp.moveaxis(maxima, 0, axis)


def segmented_cummax(x: Float[Array, "G L D"], ids: Int[Array, "G L"]) -> Array:
    """Computes a cumulative maximum that resets whenever the sorted `ids` change.

    Uses two scans of sqrt(L) steps: one within all blocks in parallel, and one across blocks.
    """
    length = x.shape[1]
    blocks, ids = to_blocks((x, ids), math.isqrt(length))
    blocks, _ = _scan_segments(blocks, ids, axis=2)
    _, (carry, carry_id) = _scan_segments(blocks[:, :, -1], ids[:, :, -1], axis=1)
    same_segment = ids == carry_id[:, :, None]
    return from_blocks(select_max(mask_to_neg_inf(carry[:, :, None], same_segment), blocks), length)


def _scan_segments(x: Array, ids: Array, axis: int) -> tuple[Array, _Entry]:
    """Returns the segmented cumulative maximum and each step's incoming (maximum, id) carry."""

    def step(previous: _Entry, entry: _Entry) -> tuple[_Entry, tuple[Array, _Entry]]:
        maximum = select_max(mask_to_neg_inf(previous[0], previous[1] == entry[1]), entry[0])
        return (maximum, entry[1]), (maximum, previous)

    x, ids = jnp.moveaxis(x, axis, 0), jnp.moveaxis(ids, axis, 0)
    _, results = lax.scan(step, (lax.full_like(x[0], 0), lax.full_like(ids[0], -1)), (x, ids))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), results)


# Elements of q per group. Larger groups reduce kernel launches on an accelerator.
CPU_GROUP_ELEMENTS = 2**19
ACCELERATOR_GROUP_ELEMENTS = 2**26

# Takes q, the tokens as KeyValues, and extra inputs as keyword arguments.
Plan = Callable[..., AttentionOutput]


def get_group_size(q: Array) -> int:
    elements = CPU_GROUP_ELEMENTS if hardware.is_cpu_target() else ACCELERATOR_GROUP_ELEMENTS
    return max(1, elements // (q.shape[1] * q.shape[3]))


def _attend_group(plan: Plan, mask: Array, arrays: dict[str, Array]) -> AttentionOutput:
    extra_inputs = dict(arrays)
    q, k, v = (extra_inputs.pop(name) for name in "qkv")
    return plan(q, KeyValues(k, v, mask), **extra_inputs)


def _read_group(group: BatchHeadSlice, arrays: Any, mask: Array) -> Any:
    return jax.tree.map(lambda x: group.read(x, mask), arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_heads(plan: Plan, mask: Bool[Array, "#B L"], arrays: dict[str, Array]) -> AttentionOutput:
    """`arrays` holds q, k, v and the plan's extra inputs, each [B, L, H, ...]."""

    def attend(group: BatchHeadSlice) -> AttentionOutput:
        out, lse = _attend_group(
            plan, group.read(mask[:, :, None]), _read_group(group, arrays, mask)
        )
        return AttentionOutput(
            group.mask_padding(out, mask), group.mask_padding(lse, mask, MASK_VALUE)
        )

    q, v = arrays["q"], arrays["v"]
    out = jnp.zeros_like(repeat_heads(v, q.shape[2]))
    zeros = AttentionOutput(out, lax.full_like(q, 0, jnp.float32, q.shape[:3]))
    return map_batch_heads(attend, zeros, get_group_size(q))


def _map_heads_bwd(
    plan: Plan, residuals: tuple[Array, dict], cotangent: AttentionOutput
) -> tuple[None, dict]:
    mask, arrays = residuals
    float_names = [name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]

    def compute_gradients(group: BatchHeadSlice) -> dict[str, Array]:
        attend = functools.partial(_attend_group, plan, group.read(mask[:, :, None]))
        _, vjp_fn = jax.vjp(attend, _read_group(group, arrays, mask))
        (gradients,) = vjp_fn(_read_group(group, cotangent, mask))
        return {name: group.mask_padding(gradients[name], mask) for name in float_names}

    q = arrays["q"]
    zeros = {name: jnp.zeros_like(repeat_heads(arrays[name], q.shape[2])) for name in float_names}
    gradients = map_batch_heads(compute_gradients, zeros, get_group_size(q))
    return None, dict.fromkeys(arrays) | {
        name: sum_head_groups(x, arrays[name].shape[2]) for name, x in gradients.items()
    }


map_heads.defvjp(lambda plan, *inputs: (map_heads(plan, *inputs), inputs), _map_heads_bwd)
