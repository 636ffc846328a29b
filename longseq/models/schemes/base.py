"""The interface through which models, tasks and converters depend on an attention scheme."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from longseq.attention import Dense, Scheme
from longseq.attention.segments import get_positions
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import require
from longseq.models.branches import GatedBranch, SchemeBranch, SchemeParams
from longseq.models.config import ModelConfig
from longseq.models.context_extension import ContextExtension, get_context_extension
from longseq.models.kv_cache import CachedAttention, DenseCachedAttention
from longseq.models.layouts import (
    Batch,
    Layout,
    create_packed_window_layout,
    create_windowed_layout,
    find_batch_segments,
)


@dataclasses.dataclass(frozen=True)
class SchemeAdapter:
    """The defaults suit a scheme that needs only q, k and v.

    Attributes:
      is_sparse: whether switching a dense model to this scheme lengthens it by default.
      supports_layer_override: whether the scheme can be an entry of `model.layer_attention`.
      global_kind_count: the size of the embedding table for global tokens; 0 without them.
      model_defaults: the settings of a new model that differ under this scheme.
      window_settings: the scheme's settings that context extension determines.
    """

    scheme_class: ClassVar[type[Scheme]]
    is_sparse: ClassVar[bool] = True
    supports_context_extension: ClassVar[bool] = True
    supports_layer_override: ClassVar[bool] = True
    global_kind_count: ClassVar[int] = 0
    model_defaults: ClassVar[dict[str, Any]] = {}
    window_settings: ClassVar[tuple[str, ...]] = ()

    config: ModelConfig

    def __post_init__(self) -> None:
        require(
            self.supports_context_extension or not self.extension,
            "model.source_length",
            f"must be 0 under {self.scheme.name!r}, got {self.config.source_length}",
        )
        message = "must be None for at least one layer, which then uses model.attention"
        require(self.layer_count, "model.layer_attention", message)

    @property
    def scheme(self) -> Any:
        return self.config.attention

    @property
    def layer_count(self) -> int:
        """The number of layers that use the scheme."""
        return self.config.layer_overrides.count(None)

    @property
    def extension(self) -> ContextExtension | None:
        return get_context_extension(self.config)

    @property
    def window_length(self) -> int:
        """The longest input that needs no context extension."""
        max_length = self.config.max_length
        return min(self.extension.window_length, max_length) if self.extension else max_length

    @classmethod
    def get_scheme_defaults(
        cls, overrides: dict[str, Any], max_length: int, source_length: int
    ) -> dict[str, Any]:
        """The scheme's settings that follow from the model's, given the user's `overrides`."""
        return {}

    @classmethod
    def get_approximation_defaults(cls, overrides: dict[str, Any], causal: bool) -> dict[str, Any]:
        """The scheme's settings that best replace a RoPE model's dense attention, untrained."""
        return {}

    def make_features(
        self, ids: np.ndarray, tokenizer: Tokenizer, prefix_length: int, padded_length: int
    ) -> dict[str, np.ndarray]:
        """The extra arrays of one example."""
        return {}

    def get_prefix_limits(self) -> dict[str, int]:
        """Upper bounds on the tokens of a question, by a description of what must hold them."""
        return {"half of the window length": self.window_length // 2}

    def supports_window_stops(self) -> bool:
        """Whether windows may end at sentence boundaries that the features choose."""
        return self.extension is not None

    @property
    def has_params(self) -> bool:
        """Whether `create_params` returns any variable."""
        return False

    def shares_params(self, scheme: Scheme) -> bool:
        """Whether `scheme`, in `model.layer_attention`, gets this one's parameters and inputs."""
        return False

    def create_params(self, rngs: nnx.Rngs) -> SchemeParams:
        """The scheme's variables in one layer."""
        return SchemeParams()

    def create_routing_state(self) -> dict[str, Any]:
        """The encoder's modules for `route_tokens`. Each has `update_centroids(step)`."""
        return {}

    def get_scheme_inputs(self, batch: Batch) -> dict[str, Array]:
        """The arrays of `batch` that the scheme takes."""
        return {}

    def create_layout(self, batch: Batch, causal: bool) -> Layout:
        segments = find_batch_segments(batch)
        positions = get_positions(segments, batch["ids"].shape[1])
        inputs = self.get_scheme_inputs(batch)
        branch = SchemeBranch(
            self.config,
            self.scheme,
            batch["mask"],
            positions,
            causal,
            inputs,
            uses_scheme_params=True,
            segments=segments,
        )
        if not self.extension:
            return Layout(batch, dataclasses.replace(branch, right_padded=True))
        if segments:
            packed = create_packed_window_layout(self.config, batch, causal)
            return dataclasses.replace(packed, extra_branches=(GatedBranch(branch, packed.tokens),))
        layout = create_windowed_layout(self.config, batch, causal, self.extension.window_length)
        gated_branch = GatedBranch(branch, layout.windows.tokens)
        return dataclasses.replace(layout, extra_branches=(gated_branch,))

    def create_cached_attention(self) -> CachedAttention | None:
        """Returns None if generation must encode the whole sequence at each step."""
        list_keys = functools.partial(self.scheme.list_causal_keys, length=1, layer=0, head_count=1)
        has_key_lists = jax.eval_shape(list_keys, np.zeros(1, np.int32)) is not None
        return CachedAttention(self.config) if has_key_lists else None

    def get_routed_layers(self) -> tuple[int, ...]:
        """The layers whose attention pattern depends on their input states."""
        return ()

    def get_stack_starts(self) -> list[int]:
        """The first layer of each run of identical layers. A routed layer is a run by itself."""
        routed = self.get_routed_layers()
        return sorted({0, *routed, *(index + 1 for index in routed)} - {self.config.num_layers})

    def route_tokens(
        self, layout: Layout, layer_index: int, x: Array, state: nnx.Dict, training: bool
    ) -> Layout:
        """The layout of the run of layers that starts at `layer_index`, whose input is `x`."""
        return layout

    def estimate_layout_length(self, length: int) -> float:
        return length

    def estimate_key_count(self, length: int, causal: bool) -> float:
        """The keys per query, or their equivalent in FLOPs."""
        window_length = min(self.extension.window_length, length) if self.extension else 0
        return self.scheme.keys_per_query(length, causal) + window_length / (1 + causal)

    def estimate_layer_flops(self, token_count: float, key_count: float) -> float:
        config = self.config
        projection_width = 2 * (config.num_heads + config.kv_head_count) * config.head_dim
        parameter_count = config.width * (
            projection_width + (2 + config.gated_mlp) * config.mlp_dim
        )
        return token_count * (
            2 * parameter_count + 4 * key_count * config.num_heads * config.head_dim
        )

    def estimate_flops(self, length: int, causal: bool) -> float:
        """The FLOPs of the layers that use the scheme."""
        counts = self.estimate_layout_length(length), self.estimate_key_count(length, causal)
        return self.layer_count * self.estimate_layer_flops(*counts)


class DenseAdapter(SchemeAdapter):
    scheme_class = Dense
    is_sparse = False

    def create_cached_attention(self) -> CachedAttention:
        return (CachedAttention if self.extension else DenseCachedAttention)(self.config)
