"""Runs a language model or a decoder one token at a time, for all beams of a batch."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from longseq.generation.beam_search import BeamState
from longseq.kernels import MASK_VALUE, AttentionOutput, cpu
from longseq.models.branches import BranchInputs
from longseq.models.config import ModelConfig
from longseq.models.context_extension import get_context_extension
from longseq.models.decoder import EncoderDecoderModel, EncoderMemory
from longseq.models.kv_cache import (
    Cache,
    CachedAttention,
    CachedBranch,
    CacheSlots,
    DenseCachedAttention,
    attend_to_all_slots,
)
from longseq.models.language_model import LanguageModel
from longseq.models.layers import apply_final_norm, apply_input_norm
from longseq.models.layouts import Batch
from longseq.models.rope import apply_rope
from longseq.models.schemes import create_adapter


def _matmul_transposed(x: Array, kernel: Float[Array, "out in"], **options: Any) -> Array:
    """XLA:CPU repacks a matmul's right operand on each call, so that should be the small `x`."""
    columns = cpu.fix_layout(x.reshape(-1, x.shape[-1]).T)
    return cpu.fix_layout(jnp.matmul(kernel, columns, **options)).T.reshape(*x.shape[:-1], -1)


class _TransposedLinear(nnx.Module):
    """`linear`, with its kernel cast and transposed once instead of at every token."""

    def __init__(self, linear: Any) -> None:
        kernel = jax.lax.optimization_barrier(linear.kernel[...].T.astype(linear.dtype))
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(linear.bias[...].astype(linear.dtype)) if linear.use_bias else None

    def __call__(self, x: Array) -> Array:
        out = _matmul_transposed(x.astype(self.kernel.dtype), self.kernel[...])
        return out if self.bias is None else out + self.bias[...]


def _unstack_layers(stack: Any) -> list[Any]:
    """A scan would copy each layer's parameters out of the stack again for every token."""
    graph, state = nnx.split(stack)
    return [
        nnx.merge(graph, jax.tree.map(operator.itemgetter(index), state))
        for index in range(stack.config.num_layers)
    ]


def _transpose_kernels(layers: list[Any]) -> None:
    for _, module in [x for layer in layers for x in nnx.iter_modules(layer)]:
        for name, child in list(vars(module).items()):
            if isinstance(child, nnx.Linear):
                setattr(module, name, _TransposedLinear(child))


def find_cached_attentions(config: ModelConfig) -> list[CachedAttention] | None:
    """Returns one for each layer, or None if some layer's scheme has no KV cache."""
    configs = [config.with_layer_scheme(x) if x else config for x in config.layer_overrides]
    attentions = {x: create_adapter(x).create_cached_attention() for x in set(configs)}
    cached = [attention for x in configs if (attention := attentions[x])]
    return cached if len(cached) == len(configs) else None


class CachedLanguageModel:
    """Computes the next token's logits. Beam search starts from the prompt's last token."""

    def __init__(
        self, network: LanguageModel, attentions: list[CachedAttention], prompts: Batch
    ) -> None:
        self._network, self._attentions, self._prompts = network, attentions, prompts
        self._prompt_lengths = (prompts["mask"].sum(1) - 1).clip(0)
        self._layers = _unstack_layers(network.encoder.layers)
        _transpose_kernels(self._layers)

    def create_cache(self, beam_count: int, max_length: int) -> list[Cache]:
        """Encodes the prompts, without their last tokens."""
        positions = jnp.arange(self._prompts["ids"].shape[1])[None]
        mask = positions < self._prompt_lengths[:, None]
        layer_qkv = self._network.encoder.compute_layer_qkv({**self._prompts, "mask": mask})
        return [
            attention.create_cache(
                (*(apply_rope(attention.config, x, positions) for x in (q, k)), v),
                mask,
                beam_count * max_length,
            )
            for attention, (q, k, v) in zip(self._attentions, layer_qkv, strict=True)
        ]

    def __call__(
        self, beams: BeamState, caches: list[Cache]
    ) -> tuple[Float[Array, "B K V"], list[Cache]]:
        encoder, config = self._network.encoder, self._network.config
        slots = CacheSlots(beams, self._prompt_lengths, self._prompts["ids"].shape[1])
        ids = beams.tokens[..., beams.step]
        window_length = config.source_length or config.max_length
        window_ids, positions = jnp.divmod(slots.positions[:, None], window_length)
        x = encoder.embeddings(ids, positions, jnp.zeros_like(ids), window_ids)
        x = apply_input_norm(config, encoder.norm, x, None)
        branches = [CachedBranch(*x, slots) for x in zip(self._attentions, caches, strict=True)]
        for index, layer in enumerate(self._layers):
            x = layer(x, [branches[index]], index, None)
        x = apply_final_norm(config, encoder.norm, x)
        return self._network.compute_logits(x, _matmul_transposed), [x.cache for x in branches]


@dataclasses.dataclass(frozen=True)
class _CachedMemoryBranch:
    """Cross-attention to keys and values that are in DenseCachedAttention's layout already."""

    mask: Bool[Array, "B L"]
    is_gated: Bool[Array, "B L"] | None

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        (q, k, v), bias = inputs.qkv, jnp.float32(0)
        if self.is_gated is not None and inputs.gate_bias is not None:
            bias = self.is_gated[:, None] * inputs.gate_bias[:, None]
        bias = jnp.where(self.mask[:, None], bias, MASK_VALUE)
        return attend_to_all_slots(q, k, v, bias[:, :, None])


class CachedDecoder:
    """Computes the next token's logits of an encoder-decoder model."""

    def __init__(self, network: EncoderDecoderModel, memory: EncoderMemory) -> None:
        self._network, self._config = network, network.decoder_config
        self._attention = DenseCachedAttention(dataclasses.replace(self._config, source_length=0))
        self._layers = _unstack_layers(network.get_decoder_stack())
        projected = (layer.cross_attention.project_kv(memory.states) for layer in self._layers)
        self._memories = [
            self._attention.create_cache((k, k, v), memory.mask, 0) for k, v in projected
        ]
        _transpose_kernels(self._layers)
        extension = get_context_extension(self._config)
        is_gated = extension.get_gated_mask(memory.mask) if extension else None
        self._memory_branch = _CachedMemoryBranch(memory.mask, is_gated)

    def create_cache(self, beam_count: int, max_length: int) -> list[Cache]:
        config, mask = self._config, self._memory_branch.mask[:, :0]
        empty = jnp.zeros((*mask.shape, config.kv_head_count, config.head_dim), config.dtype)
        cache = self._attention.create_cache((empty,) * 3, mask, beam_count * max_length)
        return [cache] * len(self._layers)

    def __call__(
        self, beams: BeamState, caches: list[Cache]
    ) -> tuple[Float[Array, "B K V"], list[Cache]]:
        network, step = self._network, beams.step
        slots = CacheSlots(beams, jnp.zeros(len(beams.tokens), jnp.int32), 0)
        branches = [CachedBranch(self._attention, cache, slots) for cache in caches]
        x = network.embed_decoder_inputs(beams.tokens[..., step], step[None, None], None)
        for index, layer in enumerate(self._layers):
            x = layer(x, branches[index], self._memories[index], [self._memory_branch], index)
        x = apply_final_norm(self._config, network.get_decoder_norm(), x)
        return network.compute_logits(x, _matmul_transposed), [branch.cache for branch in branches]
