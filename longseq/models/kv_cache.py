"""Attention of one new token per beam to a KV cache, which is never copied or reordered.

A cache has a slot for each prompt position, shared by the K beams, and then K slots for each step.
A beam reads the slots of its ancestors.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longseq.attention.base import list_key_range
from longseq.generation.beam_search import BeamState
from longseq.kernels import MASK_VALUE, AttentionOutput, cpu, merge
from longseq.models.branches import BranchInputs
from longseq.models.config import ModelConfig
from longseq.models.rope import apply_rope

Cache = tuple[Array, ...]


class CacheSlots(NamedTuple):
    """Maps positions to slots at one step. `prompt_length` is the padded length."""

    beams: BeamState
    prompt_lengths: Int[Array, "B"]
    prompt_length: int

    @property
    def positions(self) -> Int[Array, "B"]:
        """The position of each example's new token."""
        return self.prompt_lengths + self.beams.step

    @property
    def max_length(self) -> int:
        return self.prompt_length + self._ancestors.shape[2]

    @property
    def _ancestors(self) -> Int[Array, "B K T"]:
        return self.beams.cache_indirection[..., :-1]

    def _count_prompt_slots(self, slot_count: int) -> int:
        return slot_count - self._ancestors[0].size

    def write(self, cache: Array, update: Array, axis: int = 2) -> Array:
        """`update` has the K entries of this step along `axis`."""
        start = self._count_prompt_slots(cache.shape[axis]) + self.beams.step * update.shape[axis]
        return jax.lax.dynamic_update_slice_in_dim(cache, update, start, axis)

    def read(
        self, cache: Float[Array, "B H S D"], positions: Int[Array, "B *K #H N"], stride: int = 1
    ) -> Float[Array, "B K H N D"]:
        """`cache` has one prompt slot for `stride` positions.

        `positions` may have more heads than `cache`, and a beam axis.
        """
        batch_size, cached_head_count, slot_count, _ = cache.shape
        positions = _add_beam_axis(positions)
        steps = positions - self.prompt_lengths[:, None, None, None]
        ancestors = jnp.take_along_axis(self._ancestors[:, :, None], steps, 3, mode="clip")
        step_slots = self._count_prompt_slots(slot_count) + steps * ancestors.shape[1] + ancestors
        slots = jnp.where(steps < 0, positions // stride, step_slots)
        head_count = max(cached_head_count, positions.shape[2])
        heads = jnp.arange(head_count)[:, None] // (head_count // cached_head_count)
        example = jnp.arange(batch_size)[:, None, None, None]
        return cache.at[example, heads, slots.clip(0, slot_count - 1)].get(mode="promise_in_bounds")

    def get_visible_slots(self) -> Bool[Array, "B K S"]:
        """The slots of every position up to the new token's."""
        batch_size, beam_count, step_count = self._ancestors.shape
        is_written = jnp.arange(step_count)[:, None] <= self.beams.step
        is_ancestor = (self._ancestors[..., None] == jnp.arange(beam_count)) & is_written
        is_prompt = jnp.arange(self.prompt_length) < self.prompt_lengths[:, None, None]
        is_prompt = jnp.repeat(is_prompt, beam_count, 1)
        return jnp.concatenate([is_prompt, is_ancestor.reshape(batch_size, beam_count, -1)], 2)


def _add_beam_axis(positions: Int[Array, "B *K #H N"]) -> Int[Array, "B #K #H N"]:
    return positions[:, None] if positions.ndim == 3 else positions


def allocate_slots(prompt_entries: Float[Array, "B L H D"], slot_count: int) -> Array:
    """Returns a [B, H, L + slot_count, D] cache."""
    return jnp.pad(prompt_entries.swapaxes(1, 2), [(0, 0), (0, 0), (0, slot_count), (0, 0)])


def attend_to_entries(
    q: Float[Array, "B K H D"],
    k: Float[Array, "B K H_kv N D"],
    v: Float[Array, "B K H_kv N D"],
    mask: Bool[Array, "B #K #H_kv N"],
) -> AttentionOutput:
    """Attends to the entries that `CacheSlots.read` returned."""
    queries = q.reshape(*k.shape[:3], -1, q.shape[3])
    scores = jnp.einsum("BKHGD,BKHND->BKHGN", queries, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask[..., None, :], scores * q.shape[3] ** -0.5, MASK_VALUE)
    probs = jax.nn.softmax(scores).astype(v.dtype)
    out = jnp.einsum("BKHGN,BKHND->BKHGD", probs, v)
    return AttentionOutput(out.reshape(q.shape), jax.nn.logsumexp(scores, 4).reshape(q.shape[:3]))


def attend_to_all_slots(
    q: Float[Array, "B K H D"],
    keys: Float[Array, "B*H_kv S D"],
    values: Float[Array, "B*H_kv D S"],
    bias: Float[Array, "B #H #K S"],
) -> AttentionOutput:
    """The beams and the heads of a group are the queries of one matmul, which reads `keys` once."""
    batch_size, beam_count, head_count, head_dim = q.shape

    def contract(cached: Float[Array, "B*H_kv M N"], x: Float[Array, "B H K N"]) -> Array:
        x = cpu.fix_layout(x.reshape(len(cached), -1, x.shape[3]))
        product = jnp.einsum("GMN,GKN->GMK", cached, x, preferred_element_type=jnp.float32)
        return cpu.fix_layout(product).mT.reshape(batch_size, head_count, beam_count, -1)

    probs = jax.nn.softmax(contract(keys, q.swapaxes(1, 2)) * head_dim**-0.5 + bias)
    out = contract(values, probs.astype(q.dtype)).astype(q.dtype).swapaxes(1, 2)
    return AttentionOutput(out, None)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class CachedAttention:
    """One layer's causal self-attention. A step reads only the keys that its scheme lists."""

    config: ModelConfig

    def create_cache(
        self, qkv: tuple[Array, ...], mask: Bool[Array, "B L"], slot_count: int
    ) -> Cache:
        """Caches the prompt, and adds `slot_count` slots. RoPE is applied to `qkv` already."""
        return tuple(allocate_slots(x, slot_count) for x in qkv[1:])

    def update_cache(self, qkv: tuple[Array, ...], cache: Cache, slots: CacheSlots) -> Cache:
        return tuple(map(slots.write, cache, (x.swapaxes(1, 2) for x in qkv[1:])))

    def attend(
        self, q: Array, cache: Cache, slots: CacheSlots, layer_index: int
    ) -> AttentionOutput:
        key_lists = self.list_keys(slots, layer_index)
        return merge(*(self.attend_to_positions(q, cache, slots, x) for x in key_lists))

    def list_keys(self, slots: CacheSlots, layer_index: int) -> Any:
        return self.config.attention.list_causal_keys(
            slots.positions, slots.max_length, layer_index, self.config.num_heads
        )

    def attend_to_positions(
        self, q: Array, cache: Cache, slots: CacheSlots, positions: Array, stride: int = 1
    ) -> AttentionOutput:
        k, v = (slots.read(x, positions, stride) for x in cache[:2])
        positions = _add_beam_axis(positions)
        mask = (positions >= 0) & (positions <= slots.positions[:, None, None, None])
        return attend_to_entries(q, k, v, mask)


class DenseCachedAttention(CachedAttention):
    """Reads the cache in place, so it has the layout of the matmuls' left operands.

    With any reshape between the update and a matmul, XLA:CPU would copy the cache at every step.
    """

    def create_cache(
        self, qkv: tuple[Array, ...], mask: Bool[Array, "B L"], slot_count: int
    ) -> Cache:
        keys, values = (
            jax.lax.collapse(x, 0, 2) for x in super().create_cache(qkv, mask, slot_count)
        )
        return keys, values.mT

    def update_cache(self, qkv: tuple[Array, ...], cache: Cache, slots: CacheSlots) -> Cache:
        k, v = (jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in qkv[1:])
        return slots.write(cache[0], k, axis=1), slots.write(cache[1], v.mT)

    def attend(
        self, q: Array, cache: Cache, slots: CacheSlots, layer_index: int
    ) -> AttentionOutput:
        bias = jnp.where(slots.get_visible_slots()[:, None], 0, MASK_VALUE)
        return attend_to_all_slots(q, cache[0], cache[1], bias)


@dataclasses.dataclass
class CachedBranch:
    """Writes the new token to `cache`, and attends to that."""

    attention: CachedAttention
    cache: Cache
    slots: CacheSlots

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        attention, slots, config = self.attention, self.slots, self.attention.config
        q, k = (apply_rope(config, x, slots.positions[:, None]) for x in inputs.qkv[:2])
        self.cache = attention.update_cache((q, k, inputs.qkv[2]), self.cache, slots)
        output = attention.attend(q, self.cache, slots, int(inputs.layer_index))
        if not (window_length := config.source_length):
            return output
        assert inputs.gate_bias is not None
        # RoPE's logits depend only on distance, so the window can read the same keys.
        window = list_key_range(slots.positions // window_length * window_length, window_length)
        window_output = attention.attend_to_positions(q, self.cache, slots, window)
        return merge(window_output, output.add_logit_bias(inputs.gate_bias))
