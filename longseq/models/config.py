"""The settings of a model, and the named sizes."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from longseq import hardware, kernels, settings
from longseq.attention import SCHEMES, BigBird, Dense, Scheme
from longseq.attention.probe import AttentionProbe
from longseq.errors import SettingError, require, require_at_least, require_choice
from longseq.kernels.normalization import NormProbe, NormSettings
from longseq.kernels.self_check import Probe, choose_backend

_SIZE_KEYS = "num_layers", "width", "num_heads", "vocab_size", "max_length", "dropout"
SIZES: dict[str, dict[str, Any]] = {
    name: dict(zip(_SIZE_KEYS, values, strict=True))
    for name, values in {
        "tiny": (2, 128, 4, 4096, 1024, 0.0),
        "small": (6, 384, 6, 16384, 4096, 0.0),
        "base": (12, 768, 12, 32768, 4096, 0.1),
        "large": (24, 1024, 16, 32768, 4096, 0.1),
    }.items()
}

# Settings that change how a model is run, and not what it computes apart from rounding.
EXECUTION_KEYS = "dtype", "backend", "remat", "remat_policy", "scan_layers"
_DTYPES = "float32", "bfloat16"
# The groups of layers that may have a bias. "head" is a head's hidden layer.
BIASES = "qkv", "attention_output", "mlp", "norm", "head", "logits"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """docs/configuration.md explains each field."""

    num_layers: int
    width: int
    num_heads: int
    vocab_size: int
    max_length: int
    attention: Scheme = dataclasses.field(default_factory=BigBird)
    mlp_width: int | None = None
    dropout: float = 0.0
    dropout_before_norm: bool = False
    norm: str = "pre"
    norm_epsilon: float = 1e-6
    positions: str = "rotary"
    activation: str = "gelu"
    segments: int = 0
    scale_embeddings: bool = False
    source_length: int = 0
    num_kv_heads: int | None = None
    head_width: int | None = None
    gated_mlp: bool = False
    norm_type: str = "layer"
    embedding_norm: bool = False
    qk_norm: bool = False
    biases: tuple[str, ...] = BIASES
    tie_embeddings: bool = True
    rope_base: float = 10_000.0
    rope_scaling: str | None = None
    rope_factor: float = 1.0
    rope_original_length: int | None = None
    layer_attention: tuple[Scheme | None, ...] = ()
    local_rope_base: float | None = None
    dtype: str = dataclasses.field(default_factory=hardware.get_default_dtype)
    backend: str = "auto"
    remat: bool | None = None
    remat_policy: str | None = None
    scan_layers: bool | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "num_layers", "width", "num_heads", "vocab_size")
        require_at_least(self, 4, "max_length")
        require_at_least(self, 0, "segments")
        if self.source_length:
            require_at_least(self, 4, "source_length")
        require_at_least(self, 1, "mlp_width", "num_kv_heads", "head_width")
        require(
            self.num_heads % self.kv_head_count == 0,
            "num_kv_heads",
            f"must divide model.num_heads={self.num_heads}, got {self.num_kv_heads}",
        )
        require(
            self.head_width or self.width % self.num_heads == 0,
            "num_heads",
            f"must divide model.width={self.width}, got {self.num_heads}",
        )
        require(0 <= self.dropout < 1, "dropout", f"must be in [0, 1), got {self.dropout}")
        require(self.norm_epsilon > 0, "norm_epsilon", f"must be positive, got {self.norm_epsilon}")
        require_choice("norm", self.norm, ("pre", "post"))
        require_choice("positions", self.positions, ("rotary", "learned", "none"))
        require_choice("activation", self.activation, ("gelu", "gelu_tanh", "relu", "silu"))
        require_choice("norm_type", self.norm_type, ("layer", "rms"))
        require(
            self.norm == "pre" or not self.embedding_norm,
            "embedding_norm",
            "requires model.norm='pre'. A post-norm model always normalizes its embeddings",
        )
        for name in self.biases:
            require_choice("biases", name, BIASES)
        require_choice("dtype", self.dtype, _DTYPES)
        require_choice("backend", self.backend, ["auto", *kernels.BACKENDS])
        if self.remat_policy is not None:
            require_choice("remat_policy", self.remat_policy, ("mlp", "full"))
        require(
            self.positions != "rotary" or self.head_dim % 2 == 0,
            "positions",
            f"'rotary' requires an even head dimension, got {self.head_dim}",
        )
        self._validate_rope()

    def _validate_rope(self) -> None:
        require_at_least(self, 2, "rope_base", "local_rope_base")
        require_at_least(self, 1, "rope_factor", "rope_original_length")
        if self.rope_scaling is None:
            require(self.rope_factor == 1, "rope_factor", "requires model.rope_scaling")
            return
        require_choice("rope_scaling", self.rope_scaling, ("linear", "llama3", "yarn"))
        require(
            self.rope_original_length or self.rope_scaling == "linear",
            "rope_scaling",
            f"{self.rope_scaling!r} requires model.rope_original_length",
        )

    @property
    def head_dim(self) -> int:
        return self.head_width or self.width // self.num_heads

    @property
    def kv_head_count(self) -> int:
        return self.num_kv_heads or self.num_heads

    def get_resolved_sizes(self) -> dict[str, int]:
        """The values of the optional sizes, defaults included."""
        return {
            "mlp_width": self.mlp_dim,
            "num_kv_heads": self.kv_head_count,
            "head_width": self.head_dim,
        }

    @property
    def layer_overrides(self) -> tuple[Scheme | None, ...]:
        """`layer_attention`, repeated to one entry per layer. None stands for `attention`."""
        schemes = itertools.cycle(self.layer_attention or (None,))
        return tuple(itertools.islice(schemes, self.num_layers))

    @property
    def layer_schemes(self) -> tuple[Scheme, ...]:
        return tuple(scheme or self.attention for scheme in self.layer_overrides)

    @property
    def distinct_schemes(self) -> tuple[Scheme, ...]:
        """`attention`, and the other distinct schemes of the layers."""
        return tuple(dict.fromkeys([self.attention, *filter(None, self.layer_overrides)]))

    def with_layer_scheme(self, scheme: Scheme) -> "ModelConfig":
        """The settings of the layers in which `scheme` overrides `attention`."""
        changes: dict[str, Any] = {"attention": scheme, "layer_attention": (), "source_length": 0}
        if self.local_rope_base:
            changes |= {"rope_base": self.local_rope_base, "rope_scaling": None, "rope_factor": 1.0}
        return dataclasses.replace(self, **changes)

    @property
    def mlp_dim(self) -> int:
        return self.mlp_width or 4 * self.width

    @property
    def norm_settings(self) -> NormSettings:
        return NormSettings(self.norm_epsilon, self.dropout, self.norm_type == "layer")

    @property
    def kernel(self) -> kernels.Backend:
        """Until `resolve_backend` has checked a faster backend, "auto" resolves to "xla"."""
        name = "xla" if self.backend == "auto" else self.backend
        return kernels.Backend(name, finite_padding=True)

    def resolve_backend(self, causal: bool, first_candidate: str | None = None) -> "ModelConfig":
        """Replaces "auto" by the target device's backend, or raises if a named one cannot run.

        "auto" skips backends with a higher priority than `first_candidate`.
        """
        dtype, head_dim = self.dtype, self.head_dim
        if self.backend != "auto":
            with settings.prefix_error_key("model"):
                self.kernel.require_support(dtype, head_dim, self.max_length)
            return self
        return_lse, is_grouped = bool(self.source_length), self.kv_head_count < self.num_heads
        probes: tuple[Probe, ...] = (
            *(
                AttentionProbe(
                    scheme, causal, dtype, head_dim, return_lse, is_grouped, has_segments
                )
                for scheme in self.distinct_schemes
                for has_segments in sorted({False, bool(scheme.segment_alignment)})
            ),
            AttentionProbe(Dense(), True, dtype, head_dim, False, is_grouped),
            NormProbe(self.norm_settings, self.dtype, self.width),
        )
        backend = choose_backend(dtype, head_dim, self.max_length, probes, first_candidate)
        return dataclasses.replace(self, backend=backend)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        with settings.prefix_error_key("model"):
            with settings.prefix_error_key("attention"):
                scheme = settings.from_tagged_dict(SCHEMES, "scheme", values["attention"])
            overrides = tuple(map(_parse_layer_scheme, values.get("layer_attention") or ()))
            return settings.from_dict(
                cls, {**values, "attention": scheme, "layer_attention": overrides}
            )

    def to_dict(self) -> dict[str, Any]:
        attention, *overrides = (
            scheme and settings.to_tagged_dict(scheme, "scheme")
            for scheme in (self.attention, *self.layer_attention)
        )
        schemes = {"attention": attention, "layer_attention": tuple(overrides)}
        return dataclasses.asdict(self) | schemes

    def to_stored_dict(self) -> dict[str, Any]:
        """The settings that are saved with the parameters: all but EXECUTION_KEYS."""
        return {key: x for key, x in self.to_dict().items() if key not in EXECUTION_KEYS}


def _parse_layer_scheme(values: object) -> Scheme | None:
    if values is None:
        return None
    if not isinstance(values, Mapping):
        example = {"scheme": "sliding_window", "radius": 64}
        message = f"must contain None or dictionaries such as {example}, got {values!r}"
        raise SettingError("layer_attention", message)
    with settings.prefix_error_key("layer_attention"):
        return settings.from_tagged_dict(SCHEMES, "scheme", values)
