"""Attention branches: the sets of keys that a layer's attention merges into one softmax."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from longseq import sharding
from longseq.array_ops import repeat_heads
from longseq.attention.base import PER_EXAMPLE_INPUTS, AttentionContext, Scheme
from longseq.attention.windows import GatherIndex
from longseq.kernels import AttentionOutput, Pattern, Span
from longseq.models.config import ModelConfig
from longseq.models.rope import apply_rope


class SchemeParams(nnx.Module):
    """A layer's variables for its scheme. This base class has none."""

    def __call__(self, inputs: "BranchInputs", branch: "SchemeBranch") -> dict[str, Array]:
        """Returns the scheme's extra inputs."""
        return {}

    def update_centroids(self) -> None:
        """Called once per optimizer step, on the stack of all layers."""


class BranchInputs(NamedTuple):
    """What an attention module passes to each of its branches.

    Attributes:
      x: the module's input, before the projections.
      gate_bias: [H], to add to the logits of gated edges. None without context extension.
      return_lse: whether the result is merged with another branch's.
    """

    x: Float[Array, "B L E"]
    qkv: tuple[Array, ...]
    layer_index: Array | int
    key: PRNGKeyArray | None
    scheme_params: SchemeParams
    gate_bias: Array | None
    return_lse: bool


class Branch(Protocol):
    def attend(self, inputs: BranchInputs) -> AttentionOutput: ...


@dataclasses.dataclass(frozen=True)
class SchemeBranch:
    """Self-attention under `scheme`.

    Attributes:
      scheme_inputs: extra arrays for the scheme.
      uses_scheme_params: whether the layer's SchemeParams belong to `scheme`.
      token_indices: each position's index in the unwindowed sequence, if not `positions`.
      right_padded, return_lse, segments: as in AttentionContext.
    """

    config: ModelConfig
    scheme: Scheme
    mask: Bool[Array, "B L"]
    positions: Int[Array, "#B L"]
    causal: bool
    scheme_inputs: dict[str, Array] = dataclasses.field(default_factory=dict)
    uses_scheme_params: bool = False
    token_indices: Int[Array, "B L"] | None = None
    right_padded: bool = False
    return_lse: bool = True
    segments: Span | None = None

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        branch, (q, k, v) = dataclasses.replace(self, return_lse=inputs.return_lse), inputs.qkv
        q, k = self.maybe_apply_rope(q), self.maybe_apply_rope(k)
        if not self.scheme.supports_grouped_queries:
            k, v = (repeat_heads(x, q.shape[2]) for x in (k, v))
        inputs = inputs._replace(qkv=(q, k, v))
        extra = inputs.scheme_params(inputs, branch) if self.uses_scheme_params else {}
        return branch.call_sharded(self.scheme.attend, inputs.qkv, inputs.layer_index, **extra)

    def maybe_apply_rope(self, x: Array) -> Array:
        return apply_rope(self.config, x, self.positions)

    def call_sharded(
        self, method: Callable[..., Any], arrays: tuple, layer_index: Array | int, **extra: Array
    ) -> Any:
        """Calls a scheme's `method` on [B, L, H, D] `arrays` and an AttentionContext, per shard.

        Extra inputs have a leading batch axis or a leading head axis.
        """
        per_head = self.scheme_inputs | extra
        per_example = {x: per_head.pop(x) for x in sorted(PER_EXAMPLE_INPUTS & per_head.keys())}
        like_q = {x: per_example.pop(x) for x in list(per_example) if per_example[x].ndim == 4}
        kernel, shard_count = self.config.kernel, sharding.get_axis_size("sequence", "tensor")

        def call_local(
            per_token: Any, per_example: Any, per_head: dict, layer_index: Array, shard_index: Array
        ) -> Any:
            (arrays, like_q), (mask, segments, per_example) = per_token, per_example
            context = AttentionContext(
                kernel,
                mask,
                self.causal,
                layer_index,
                self.config.num_layers,
                like_q | per_example | per_head,
                shard_index,
                shard_count,
                self.right_padded,
                self.return_lse,
                segments,
            )
            return method(*arrays, context)

        return sharding.shard_map_over_heads(
            call_local,
            (arrays, like_q),
            (self.mask, self.segments, per_example),
            per_head,
            layer_index,
        )


@dataclasses.dataclass(frozen=True)
class GatedBranch:
    """Runs `branch` on the mean of each token's copies under `index`, and applies the gate."""

    branch: SchemeBranch
    index: GatherIndex

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        x, *qkv = map(self.index.scatter_mean, (inputs.x, *inputs.qkv))
        output = self.branch.attend(inputs._replace(x=x, qkv=tuple(qkv)))
        return jax.tree.map(self.index.gather, output).add_logit_bias(inputs.gate_bias)


@dataclasses.dataclass
class RecordingBranch:
    """Runs `branch`, and keeps its `qkv`."""

    branch: Branch
    qkv: tuple[Array, ...] = ()

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        self.qkv = inputs.qkv
        return self.branch.attend(inputs)


@dataclasses.dataclass(frozen=True)
class MemoryBranch:
    """Dense cross-attention to the encoder positions in `mask`, and in each query's `ranges`."""

    config: ModelConfig
    mask: Bool[Array, "B L"]
    is_gated: bool = False
    ranges: Span | None = None

    def attend(self, inputs: BranchInputs) -> AttentionOutput:
        def attend_local(
            qkv: tuple[Array, Array, Array], masks: tuple[Array, Span | None], *_: object
        ) -> AttentionOutput:
            # Merged branches divide the mask between them, which leaves holes in each.
            pattern = Pattern(None, *masks, right_padded=not inputs.return_lse)
            return self.config.kernel(*qkv, pattern, return_lse=inputs.return_lse)

        output = sharding.shard_map_over_heads(
            attend_local, inputs.qkv, (self.mask, self.ranges), None, None
        )
        return output.add_logit_bias(inputs.gate_bias) if self.is_gated else output
