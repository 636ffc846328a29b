"""The token, position, token-type and window embeddings."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from longseq import sharding
from longseq.models.config import ModelConfig
from longseq.models.context_extension import get_context_extension
from longseq.models.layers import ROW_PARALLEL, create_embedding


class Embeddings(nnx.Module):
    """`global_kind_count` is the size of the table for a scheme's global tokens, if it has any."""

    def __init__(self, config: ModelConfig, global_kind_count: int, rngs: nnx.Rngs) -> None:
        self.config, self.extension = config, get_context_extension(config)
        self.tokens = create_embedding(config, config.vocab_size, rngs, ROW_PARALLEL)
        if config.positions == "learned":
            length = self.extension.window_length if self.extension else config.max_length
            self.positions = create_embedding(config, length, rngs)
        if config.segments:
            self.segments = create_embedding(config, config.segments, rngs)
        if self.extension:
            # Positions restart in each window, so only this embedding distinguishes windows.
            count = self.extension.window_embedding_count
            self.windows = create_embedding(config, count, rngs, initializer=nnx.initializers.zeros)
        if global_kind_count:
            self.global_kinds = create_embedding(config, global_kind_count, rngs)

    def embed_tokens(self, ids: Int[Array, "B L"]) -> Float[Array, "B L E"]:
        # A lookup in a sharded table would communicate the activations instead.
        x = jnp.take(sharding.replicate(self.tokens.embedding[...]), ids, 0)
        scale = self.config.width**0.5 if self.config.scale_embeddings else 1
        return sharding.shard_activations(x) * scale

    def __call__(
        self,
        ids: Int[Array, "B L"],
        positions: Int[Array, "#B L"],
        token_type_ids: Int[Array, "B L"],
        window_ids: Int[Array, "#B L"] | None = None,
    ) -> Float[Array, "B L E"]:
        x = self.embed_tokens(ids)
        if self.config.positions == "learned":
            x += self.positions(positions)
        if self.config.segments:
            x += self.segments(jnp.minimum(token_type_ids, self.config.segments - 1))
        if self.extension and window_ids is not None:
            x += self.windows(jnp.minimum(window_ids, self.windows.num_embeddings - 1))
        return x
