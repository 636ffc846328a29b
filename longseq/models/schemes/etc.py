"""ETC in a model: global tokens for the text's structure, and relative position embeddings."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from longseq import sharding
from longseq.attention import ETC
from longseq.data.text_structure import QUESTION, find_structure
from longseq.data.tokenizers.base import Tokenizer
from longseq.models.branches import BranchInputs, SchemeBranch, SchemeParams
from longseq.models.config import ModelConfig
from longseq.models.embeddings import Embeddings
from longseq.models.layouts import Batch, EncoderOutput, Layout
from longseq.models.schemes.base import SchemeAdapter


class EdgeLabelParams(SchemeParams):
    def __init__(self, config: ModelConfig, scheme: ETC, rngs: nnx.Rngs) -> None:
        shape = config.num_heads, scheme.labels, config.head_dim
        self.label_vectors = nnx.Param(
            0.5 * jax.random.truncated_normal(rngs.params(), -2, 2, shape)
        )
        self.label_biases = nnx.Param(jnp.zeros(shape[:2]))

    def __call__(self, inputs: BranchInputs, branch: SchemeBranch) -> dict[str, Array]:
        return {"label_vectors": self.label_vectors[...], "label_biases": self.label_biases[...]}


class GlobalTokenLayout(Layout):
    """The global tokens, followed by the sequence."""

    def embed_batch(self, embeddings: Embeddings) -> Array:
        global_states = embeddings.global_kinds(self.batch["structure"][..., 0])
        return self.arrange_tokens(EncoderOutput(super().embed_batch(embeddings), global_states))

    def arrange_tokens(self, states: EncoderOutput) -> Array:
        streams = sharding.shard_activations([states.global_hidden_states, states.hidden_states])
        return sharding.shard_map_over_features(lambda x, _: jnp.concatenate(x, 1), streams)

    def restore_tokens(self, x: Array) -> EncoderOutput:
        global_count = self.batch["structure"].shape[1]
        return sharding.shard_map_over_features(
            lambda x, _: EncoderOutput(x[:, global_count:], x[:, :global_count]), x
        )


class ETCAdapter(SchemeAdapter):
    scheme_class = ETC
    supports_context_extension = False
    supports_layer_override = False
    has_params = True
    global_kind_count = QUESTION + 1
    model_defaults: ClassVar[dict[str, Any]] = {"positions": "none"}

    def make_features(
        self, ids: np.ndarray, tokenizer: Tokenizer, prefix_length: int, padded_length: int
    ) -> dict[str, np.ndarray]:
        """`structure` is [G, 3]: each global token's kind, and the range of its member tokens."""
        max_count = self.scheme.global_tokens
        structure = find_structure(ids, tokenizer, max_count, max(prefix_length, 1))
        padded_count = self.scheme.get_default_global_count(padded_length)
        while padded_count < len(structure):
            padded_count *= 2
        padding = min(padded_count, max_count) - len(structure)
        return {"structure": np.pad(structure, [(0, padding), (0, 0)]).astype(np.int32)}

    def get_prefix_limits(self) -> dict[str, int]:
        limit = {"half of global_tokens": self.scheme.global_tokens // 2}
        return super().get_prefix_limits() | limit

    def create_params(self, rngs: nnx.Rngs) -> SchemeParams:
        return EdgeLabelParams(self.config, self.scheme, rngs)

    def create_layout(self, batch: Batch, causal: bool) -> Layout:
        kinds, start, stop = jnp.unstack(batch["structure"], axis=-1)
        positions = jnp.arange(batch["ids"].shape[1])[None]
        mask = jnp.concatenate([kinds > 0, batch["mask"]], 1)
        branch = SchemeBranch(
            self.config,
            dataclasses.replace(self.scheme, global_tokens=kinds.shape[1]),
            mask,
            jnp.concatenate([start, jnp.broadcast_to(positions, batch["ids"].shape)], 1),
            causal,
            {"members": (start[..., None] <= positions) & (positions < stop[..., None])},
            uses_scheme_params=True,
            token_indices=mask.cumsum(1) - 1,
        )
        return GlobalTokenLayout(batch, branch)

    def estimate_layout_length(self, length: int) -> float:
        return length + self.scheme.get_default_global_count(length)
