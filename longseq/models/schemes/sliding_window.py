"""Sliding-window attention in a model: its global tokens, and Longformer's projections for them."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from longseq.attention import Scheme, SlidingWindow
from longseq.errors import require
from longseq.models.branches import BranchInputs, SchemeBranch, SchemeParams
from longseq.models.config import ModelConfig
from longseq.models.layers import create_qkv_projections, split_heads
from longseq.models.layouts import Batch
from longseq.models.schemes.base import SchemeAdapter


class GlobalProjections(SchemeParams):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.query, self.key, self.value = create_qkv_projections(config, rngs)

    def __call__(self, inputs: BranchInputs, branch: SchemeBranch) -> dict[str, Array]:
        if "global_indices" not in branch.scheme_inputs:
            return {}
        projections = self.query, self.key, self.value
        q, k, v = (split_heads(branch.config, linear(inputs.x)) for linear in projections)
        # An attention map appends features to the values.
        v = jnp.concatenate([v, inputs.qkv[2][..., v.shape[3] :]], 3)
        q, k = branch.maybe_apply_rope(q), branch.maybe_apply_rope(k)
        return {"global_q": q, "global_k": k, "global_v": v}


class SlidingWindowAdapter(SchemeAdapter):
    scheme_class = SlidingWindow

    def __post_init__(self) -> None:
        super().__post_init__()
        message = "must be False with model.qk_norm=True"
        require(
            not (self.has_params and self.config.qk_norm),
            "model.attention.global_projections",
            message,
        )

    @property
    def has_params(self) -> bool:
        return self.scheme.global_projections

    def shares_params(self, scheme: Scheme) -> bool:
        return self.has_params and isinstance(scheme, SlidingWindow) and scheme.global_projections

    def create_params(self, rngs: nnx.Rngs) -> SchemeParams:
        return GlobalProjections(self.config, rngs) if self.has_params else SchemeParams()

    def get_scheme_inputs(self, batch: Batch) -> dict[str, Array]:
        return {"global_indices": batch["global_indices"]} if "global_indices" in batch else {}
