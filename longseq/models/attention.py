"""Multi-head attention. Its branches make it self-attention, cross-attention or cached."""

from collections.abc import Sequence

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from longseq import kernels
from longseq.models.branches import Branch, BranchInputs, SchemeParams
from longseq.models.config import ModelConfig
from longseq.models.context_extension import compute_gate_bias, get_context_extension
from longseq.models.layers import (
    ROW_PARALLEL,
    LayerNorm,
    create_linear,
    create_qkv_projections,
    split_heads,
)
from longseq.models.schemes import create_adapter


class MultiHeadAttention(nnx.Module):
    """With `is_cross` it also holds its sublayer's norm, and has no scheme parameters."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, is_cross: bool = False) -> None:
        self.config, self.extension = config, get_context_extension(config)
        self.query, self.key, self.value = create_qkv_projections(config, rngs)
        query_width = config.num_heads * config.head_dim
        self.output = create_linear(
            config, query_width, config.width, rngs, ROW_PARALLEL, "attention_output"
        )
        if config.qk_norm:
            self.query_norm, self.key_norm = (LayerNorm(config, config.head_dim) for _ in "qk")
        if self.extension:
            # New cross-attention has no behavior to preserve. A warm start closes a trained one.
            self.gate = self.extension.create_gate(config.num_heads, is_open=is_cross)
        if is_cross:
            self.norm = LayerNorm(config)
        self.scheme = SchemeParams() if is_cross else create_adapter(config).create_params(rngs)

    def __call__(
        self,
        x: Float[Array, "B L E"],
        branches: Sequence[Branch],
        layer_index: Array | int,
        key: PRNGKeyArray | None = None,
        memory: tuple[Array, Array] | None = None,
    ) -> Array:
        """`memory` holds the keys and values to attend to, if they are not those of `x`."""
        qkv = self.project_query(x), *(memory or self.project_kv(x))
        out = self.attend(x, qkv, branches, layer_index, key)
        return self.output(out.reshape(*x.shape[:2], -1))

    def project_query(self, x: Float[Array, "B L E"]) -> Float[Array, "B L H D"]:
        q = split_heads(self.config, self.query(x))
        return self.query_norm(q) if self.config.qk_norm else q

    def project_kv(self, x: Float[Array, "B L E"]) -> tuple[Array, Array]:
        k, v = (split_heads(self.config, linear(x)) for linear in (self.key, self.value))
        return self.key_norm(k) if self.config.qk_norm else k, v

    def attend(
        self,
        x: Array,
        qkv: tuple[Array, ...],
        branches: Sequence[Branch],
        layer_index: Array | int,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "B L H D"]:
        """One softmax over the keys of all `branches`. Values may be wider than keys."""
        gate_bias = compute_gate_bias(self.gate) if self.extension else None
        inputs = BranchInputs(x, qkv, layer_index, key, self.scheme, gate_bias, len(branches) > 1)
        return kernels.merge(*(branch.attend(inputs) for branch in branches)).out
