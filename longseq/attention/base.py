"""The Scheme interface, its AttentionContext, and dense attention."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from longseq.kernels import AttentionOutput, Backend, Pattern, Span

# The inputs of schemes whose first axis is the batch. Other inputs have no batch axis.
PER_TOKEN_INPUTS = frozenset(
    {"states", "row_keys", "row_values", "groups", "global_q", "global_k", "global_v"}
)
PER_EXAMPLE_INPUTS = PER_TOKEN_INPUTS | {"members", "prefix", "global_indices"}


class SegmentAlignment(NamedTuple):
    """A packed document above `max_unaligned_length` must start a block, and share none."""

    block_size: int = 1
    max_unaligned_length: int = 0


@dataclasses.dataclass(frozen=True)
class AttentionContext:
    """The arguments of `attend` other than q, k, v and the scheme.

    Attributes:
      head_shard_index, num_head_shards: the shard of the head axis that q, k and v contain.
      right_padded: True if padding occurs only at the end of each sequence.
      return_lse: False if the scheme's result is not merged with another, so `lse` may be None.
      segments: in packed sequences, the range of each token's document.
    """

    kernel: Backend
    mask: Bool[Array, "#B L"]
    causal: bool
    layer: int | Array
    num_layers: int
    inputs: dict[str, Array] = dataclasses.field(default_factory=dict)
    head_shard_index: int | Array = 0
    num_head_shards: int = 1
    right_padded: bool = False
    return_lse: bool = True
    segments: Span | None = None

    @property
    def pattern(self) -> Pattern:
        """The pattern that applies only the padding mask, the segments and causality."""
        right_padded = self.right_padded and self.segments is None
        return Pattern(
            self.mask, self.mask, self.segments, causal=self.causal, right_padded=right_padded
        )

    def attend_dense(self, q: Array, k: Array, v: Array) -> AttentionOutput:
        """Computes attention under `pattern`; `lse` may be None unless `return_lse`."""
        return self.kernel(q, k, v, self.pattern, self.return_lse)


def get_sequence_lengths(mask: Bool[Array, "B L"]) -> Int[Array, "B"]:
    """Returns the index of the last non-padding token of each sequence, plus 1."""
    return jnp.where(mask, jnp.arange(1, mask.shape[1] + 1), 0).max(1)


def list_key_range(start: Int[Array, "B"], count: int) -> Int[Array, "B 1 count"]:
    return start[:, None, None] + jnp.arange(count)


class Scheme(abc.ABC):
    """A frozen dataclass of settings that defines an attention pattern."""

    name: ClassVar[str]

    @property
    def depends_on_head_index(self) -> bool:
        return False

    @property
    def supports_grouped_queries(self) -> bool:
        """Whether `attend` takes k and v with fewer heads than q. If not, callers repeat them."""
        return False

    @property
    def segment_alignment(self) -> SegmentAlignment | None:
        """What `attend` requires of `context.segments`. None if it does not support them."""
        return None

    def get_document_start(self, length: int) -> int:
        """Returns the index to which `attend` shifts a left-padded document; `length` for none."""
        return 0

    def align_inputs(
        self, inputs: dict[str, Array], align: Callable[[Array], Array], order: Int[Array, "B L"]
    ) -> dict[str, Array]:
        """Returns `inputs` permuted like q, k and v when `attend` removes left padding.

        `order` holds the source index of each position; `align` applies it to a [B, L, ...] array.
        """
        return inputs | {name: align(inputs[name]) for name in inputs.keys() & PER_TOKEN_INPUTS}

    def check_causal(self) -> None:  # noqa: B027
        """Raises SettingError if these settings have no causal form."""

    def list_causal_keys(
        self, positions: Int[Array, "B"], length: int, layer: int, head_count: int
    ) -> list[Int[Array, "B #H N"]] | None:
        """Returns the key positions of one causal query per example, for decoding with a KV cache.

        The arrays are disjoint, and entries outside [0, position] are ignored. `length` exceeds
        every position. None means that decoding must encode the whole sequence at each step.
        """
        return None

    def get_input_shapes(
        self, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, tuple]:
        """Returns the shapes of the optional inputs of `attend`. None matches any size."""
        return {}

    def sample_inputs(
        self, rng: np.random.Generator, batch_size: int, length: int, head_count: int, head_dim: int
    ) -> dict[str, np.ndarray]:
        """Samples the inputs whose defaults would leave part of a kernel untested."""
        return {}

    @abc.abstractmethod
    def keys_per_query(self, length: int, causal: bool) -> float:
        """Estimates the number of attention logits per query and head."""

    @abc.abstractmethod
    def attend(
        self, q: Array, k: Array, v: Array, context: AttentionContext
    ) -> AttentionOutput: ...


@dataclasses.dataclass(frozen=True)
class Dense(Scheme):
    """Full attention, in linear memory."""

    name = "dense"
    supports_grouped_queries = True
    segment_alignment = SegmentAlignment()

    def get_document_start(self, length: int) -> int:
        return length

    def list_causal_keys(
        self, positions: Int[Array, "B"], length: int, layer: int, head_count: int
    ) -> list[Int[Array, "B 1 N"]]:
        return [list_key_range(jnp.zeros_like(positions), length)]

    def keys_per_query(self, length: int, causal: bool) -> float:
        return length / (1 + causal)

    def attend(self, q: Array, k: Array, v: Array, context: AttentionContext) -> AttentionOutput:
        return context.attend_dense(q, k, v)
