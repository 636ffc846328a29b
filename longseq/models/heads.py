"""The classification and question-answering models: an encoder with a head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from longseq.kernels.dropout import apply_dropout
from longseq.models import layers
from longseq.models.config import ModelConfig
from longseq.models.documents import Documents, find_documents
from longseq.models.encoder import Encoder
from longseq.models.layers import LayerNorm
from longseq.models.layouts import WindowStarts
from longseq.models.pooling import pool_states


class HeadTransform(nnx.Module):
    """The hidden layer that a head starts with, or none if `activation` is None."""

    def __init__(
        self, config: ModelConfig, activation: str | None, has_norm: bool, rngs: nnx.Rngs
    ) -> None:
        self.config, self.activation, self.has_norm = config, activation, has_norm
        if activation:
            width = config.width
            self.transform = layers.create_linear(config, width, width, rngs, bias_group="head")
        if activation and has_norm:
            self.norm = LayerNorm(config)

    def transform_states(self, x: Float[Array, "... E"]) -> Float[Array, "... E"]:
        if self.activation is None:
            return x
        x = layers.ACTIVATIONS[self.activation](self.transform(x))
        return self.norm(x) if self.has_norm else x


class ClassificationHead(HeadTransform):
    def __init__(
        self, config: ModelConfig, label_count: int, activation: str, has_norm: bool, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, activation, has_norm, rngs)
        self.output = layers.create_linear(config, config.width, label_count, rngs)

    def __call__(self, x: Float[Array, "B E"], key: PRNGKeyArray | None) -> Float[Array, "B C"]:
        key = layers.fold_in_optional(key, self.config.num_layers + 1)
        x = apply_dropout(self.transform_states(x), self.config.dropout, key)
        return self.output(x).astype(jnp.float32)


class SequenceClassificationModel(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        label_count: int,
        activation: str,
        has_norm: bool,
        pooling: str,
        weight_windows: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.encoder, self.pooling = Encoder(config, rngs, has_global_prefix=True), pooling
        self.weight_windows = weight_windows
        self.class_head = ClassificationHead(config, label_count, activation, has_norm, rngs)

    def __call__(self, batch: dict[str, Array], key: PRNGKeyArray | None) -> Float[Array, "B C"]:
        pooled = pool_states(self.encoder(batch, key), batch, self.pooling, self.weight_windows)
        return self.class_head(pooled, key)


class QAHead(HeadTransform):
    """`kind` and `unit` are zero-initialized, so they do not affect predictions until trained."""

    def __init__(
        self, config: ModelConfig, has_mlp: bool, has_transform: bool, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, config.activation if has_transform else None, True, rngs)
        self.has_mlp = has_mlp
        if has_mlp:
            self.expand = layers.create_linear(config, config.width, config.mlp_dim, rngs)
            self.contract = layers.create_linear(config, config.mlp_dim, config.width, rngs)
            self.norm = LayerNorm(config)
        self.span, self.kind, self.unit = (
            nnx.Linear(
                config.width,
                output_count,
                kernel_init=initializer,
                kernel_metadata=layers.WEIGHT_DECAY,
                rngs=rngs,
            )
            for output_count, initializer in [
                (2, nnx.initializers.normal(0.02)),
                (3, nnx.initializers.zeros),
                (1, nnx.initializers.zeros),
            ]
        )

    def __call__(self, x: Float[Array, "B L E"], documents: Documents) -> dict[str, Array]:
        x = self.transform_states(x)
        if self.has_mlp:
            x = self.norm(
                x + self.contract(layers.ACTIVATIONS[self.config.activation](self.expand(x)))
            )
        start, end = jnp.unstack(self.span(x), axis=-1)
        return {
            "start": start,
            "end": end,
            "kind": self.kind(documents.get_first(x)),
            "unit": self.unit(x)[..., 0],
        }


class QuestionAnsweringModel(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        head_mlp: bool,
        head_transform: bool,
        null_pooling: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.encoder, self.null_pooling = (
            Encoder(config, rngs, has_global_prefix=True),
            null_pooling,
        )
        self.answer_head = QAHead(config, head_mlp, head_transform, rngs)

    def __call__(self, batch: dict[str, Array], key: PRNGKeyArray | None) -> dict[str, Array]:
        """Returns logits: `start` and `end` per token, `kind` (span, yes, no), `unit` per unit id.

        `batch["unit"]` gives each token the id of its sentence or paragraph, or 0.
        """
        encoded, documents = self.encoder(batch, key), find_documents(batch)
        logits = self.answer_head(encoded.hidden_states, documents)
        if encoded.window_starts and self.null_pooling == "min":
            for name, x in self._compute_null_logits(encoded.window_starts, documents).items():
                logits[name] = documents.set_first(logits[name], x)

        def average_by_unit(x: Array, unit: Array) -> Array:
            total, token_count = (
                jax.ops.segment_sum(y, unit, len(x)) for y in (x, jnp.ones_like(x))
            )
            return total / jnp.maximum(token_count, 1)

        return logits | {"unit": jax.vmap(average_by_unit)(logits["unit"], batch["unit"])}

    def _compute_null_logits(self, windows: WindowStarts, documents: Documents) -> dict[str, Array]:
        """The [CLS] logits of each document's window with the lowest start + end logit."""
        logits = self.answer_head(windows.states, documents)
        costs = jnp.where(windows.token_counts > 0, logits["start"] + logits["end"], jnp.inf)
        return {name: documents.select_at_min(logits[name], costs) for name in ("start", "end")}
