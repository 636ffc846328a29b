"""BigBird in a model."""

from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool

from longseq import settings
from longseq.attention import BigBird
from longseq.attention.block_selection import find_top_blocks, find_unlisted_blocks, sum_blocks
from longseq.kernels import AttentionOutput, merge
from longseq.models.kv_cache import Cache, CachedAttention, CacheSlots, allocate_slots
from longseq.models.schemes.base import SchemeAdapter

_APPROXIMATION_KEY_COUNT, _APPROXIMATION_GLOBAL_TOKENS = 1024, 64


class _ContentCachedAttention(CachedAttention):
    """Its cache also has the sums of each block's queries and keys, to select content blocks.

    The prompt has one such slot per block. A step's slot sums its block up to that step.
    """

    def create_cache(
        self, qkv: tuple[Array, ...], mask: Bool[Array, "B L"], slot_count: int
    ) -> Cache:
        sums = (sum_blocks(x, mask, self._scheme.block_size) for x in qkv[:2])
        sum_cache = (allocate_slots(x, slot_count) for x in sums)
        return *super().create_cache(qkv, mask, slot_count), *sum_cache

    def update_cache(self, qkv: tuple[Array, ...], cache: Cache, slots: CacheSlots) -> Cache:
        block_size, position = self._scheme.block_size, slots.positions[:, None, None]

        def add_to_block(x: Array, sums: Array) -> Array:
            previous = slots.read(sums, position - 1, block_size)[:, :, :, 0]
            total = x + jnp.where(position[..., None] % block_size > 0, previous, 0)
            return slots.write(sums, total.swapaxes(1, 2))

        return *super().update_cache(qkv, cache[:2], slots), *map(add_to_block, qkv, cache[2:])

    def attend(
        self, q: Array, cache: Cache, slots: CacheSlots, layer_index: int
    ) -> AttentionOutput:
        scheme, key_lists = self._scheme, self.list_keys(slots, layer_index)
        block_size = scheme.block_size
        row = slots.positions[:, None, None] // block_size
        columns = jnp.arange(-(-slots.max_length // block_size))
        queries = slots.read(cache[2], row * block_size - 1, block_size)[:, :, :, 0]
        keys = slots.read(cache[3], (columns + jnp.ones_like(row)) * block_size - 1, block_size)
        is_candidate = columns < row
        for positions in key_lists:
            is_candidate &= find_unlisted_blocks(
                positions[..., ::block_size] // block_size, len(columns)
            )
        blocks = find_top_blocks(queries, keys, is_candidate[:, None], scheme.content_blocks)
        key_lists.append(scheme.list_block_positions(blocks))
        return merge(*(self.attend_to_positions(q, cache, slots, x) for x in key_lists))

    @property
    def _scheme(self) -> BigBird:
        return cast(BigBird, self.config.attention)


class BigBirdAdapter(SchemeAdapter):
    scheme_class = BigBird

    @classmethod
    def get_scheme_defaults(
        cls, overrides: dict[str, Any], max_length: int, source_length: int
    ) -> dict[str, Any]:
        is_default_pattern = overrides.get("pattern", "default") == "default"
        return {} if is_default_pattern else {"plan_length": max_length}

    @classmethod
    def get_approximation_defaults(cls, overrides: dict[str, Any], causal: bool) -> dict[str, Any]:
        """`content_blocks` fills the keys per query up to _APPROXIMATION_KEY_COUNT."""
        if overrides.get("pattern", "default") != "default":
            return {}
        # A small block_size lowers an encoder's loss, and a long window a decoder's.
        block_size, window_length = (64, 1216) if causal else (16, 144)
        block_size = max(overrides.get("block_size", block_size), 1)
        values: dict[str, Any] = {
            "block_size": block_size,
            "global_blocks": -(-_APPROXIMATION_GLOBAL_TOKENS // block_size),
            "window_blocks": window_length // block_size | 1,
            "random_blocks": 0,
            "trailing_blocks": int(not causal),
        }
        with settings.prefix_error_key("model.attention"):
            scheme = BigBird(**values | settings.select_fields(BigBird, overrides))
        remaining_key_count = _APPROXIMATION_KEY_COUNT - scheme.keys_per_query(2**31, causal)
        return values | {"content_blocks": max(int(remaining_key_count // block_size), 0)}

    def create_cached_attention(self) -> CachedAttention:
        return (_ContentCachedAttention if self.scheme.content_blocks else CachedAttention)(
            self.config
        )

    def get_prefix_limits(self) -> dict[str, int]:
        limits, scheme = super().get_prefix_limits(), self.scheme
        # global_blocks=0 is an ablation, in which the question is not meant to be global.
        if scheme.pattern == "default" and scheme.global_blocks and not self.extension:
            limits["global_blocks * block_size"] = scheme.global_blocks * scheme.block_size
        return limits
