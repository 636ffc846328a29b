"""Extends a dense model's context, so that it starts as its source applied to windows.

The scheme's long-range edges join each window's softmax behind a learned gate per head.
"""

import dataclasses
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from longseq.attention.base import get_sequence_lengths
from longseq.kernels import Span
from longseq.models.config import ModelConfig

# A gate adds CLOSED_GATE + GATE_GAIN * parameter to the logits of a head's gated edges. Adam
# moves a parameter by about the learning rate, so without the gain it would take 100,000 steps.
CLOSED_GATE = -4.0
GATE_GAIN = 500.0
# The weight of a gated key relative to an ungated one. It is 0.018 at CLOSED_GATE.
_MIN_OPEN_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True)
class ContextExtension:
    """`window_length` is the source's length, at which positions restart."""

    window_length: int
    max_length: int

    @property
    def window_embedding_count(self) -> int:
        """A prefix may take half of each window."""
        return 2 * math.ceil(self.max_length / self.window_length)

    def create_gate(self, head_count: int, is_open: bool) -> nnx.Param:
        return nnx.Param(jnp.full(head_count, is_open * -CLOSED_GATE / GATE_GAIN, jnp.float32))

    def get_gated_mask(
        self, mask: Bool[Array, "B L"], segments: Span | None = None
    ) -> Bool[Array, "B L"]:
        """The tokens that the source would have truncated. It kept the final [SEP]."""
        index = jnp.arange(mask.shape[1])
        start, stop = segments or (0, get_sequence_lengths(mask)[:, None])
        return (index >= start + self.window_length - 1) & (index < stop - 1)


def get_context_extension(config: ModelConfig) -> ContextExtension | None:
    if not config.source_length:
        return None
    return ContextExtension(config.source_length, config.max_length)


def compute_gate_bias(gate: nnx.Param) -> Float[Array, "H"]:
    return CLOSED_GATE + GATE_GAIN * gate[...]


def is_gate_open(gate: nnx.Param) -> Bool[Array, ""]:
    """Whether gated keys get enough attention to affect the output, on average over `gate`."""
    return jnp.exp(jnp.minimum(compute_gate_bias(gate), 0)).mean() >= _MIN_OPEN_WEIGHT
