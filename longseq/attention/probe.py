"""The computation with which the backend "auto" checks a scheme on a device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from longseq.attention.base import AttentionContext, Dense, Scheme
from longseq.attention.segments import find_segments
from longseq.kernels import MASK_VALUE, Backend

# Odd, and long enough for a GPU to split the rows of global blocks.
_LENGTH = 1151
_SEGMENT_BOUNDARY = 960
# Enough work for several programs to share each multiprocessor.
_BATCH_SIZE, _HEAD_COUNT = 2, 8


@dataclasses.dataclass(frozen=True)
class AttentionProbe:
    """The output and gradients for two documents, of which one is padded.

    With `has_segments`, the last tokens of each sequence are a further document.
    """

    scheme: Scheme
    causal: bool
    dtype: str
    head_dim: int
    return_lse: bool = False
    has_grouped_queries: bool = False
    has_segments: bool = False

    def make_inputs(self) -> Any:
        rng, shape = np.random.default_rng(0), (_BATCH_SIZE, _LENGTH, _HEAD_COUNT, self.head_dim)
        *qkv, d_out = rng.standard_normal((4, *shape), np.float32).astype(jnp.dtype(self.dtype))
        if self.has_grouped_queries and self.scheme.supports_grouped_queries:
            qkv[1:] = (x[:, :, ::2] for x in qkv[1:])
        mask = np.arange(_LENGTH) < np.array([[_LENGTH], [_LENGTH * 2 // 3]])
        return qkv, d_out, mask, self.scheme.sample_inputs(rng, *shape)

    def find_length_error(self, backend: Backend, length: int) -> str | None:
        """Traces at `length`; returns the error if the block tables exceed TPU scalar memory."""
        uses_splash = isinstance(self.scheme, Dense) and not self.return_lse
        if backend.name != "tpu" or uses_splash:
            return None
        x = jax.ShapeDtypeStruct((1, length, 1, self.head_dim), self.dtype)
        inputs: Any = [x, x, x], x, jax.ShapeDtypeStruct((1, length), bool), {}
        try:
            jax.eval_shape(functools.partial(self.compute_outputs, backend), inputs)
        except Exception as error:  # A user's scheme can raise anything.
            return f"cannot trace {length:,} tokens ({error})"
        return None

    def compute_outputs(self, backend: Backend, inputs: Any) -> Any:
        qkv, d_out, mask, scheme_inputs = inputs
        options: dict[str, Any] = {"right_padded": True, "return_lse": self.return_lse}
        if self.has_segments and (alignment := self.scheme.segment_alignment):
            boundary = _SEGMENT_BOUNDARY - _SEGMENT_BOUNDARY % alignment.block_size
            segment_ids = jnp.broadcast_to(jnp.arange(mask.shape[1]) >= boundary, mask.shape)
            options["segments"] = find_segments(segment_ids, jnp.asarray(mask))
        context = AttentionContext(backend, mask, self.causal, 0, 1, scheme_inputs, **options)

        def attend(q: Array, k: Array, v: Array) -> Array:
            out, lse = self.scheme.attend(q, k, v, context)
            if not self.return_lse:
                return out
            # Merging with a second softmax scales the output in this way.
            gate = jax.nn.sigmoid(jnp.where(lse > MASK_VALUE / 2, lse, 0) - 6)
            return (out * gate[..., None]).astype(out.dtype)

        out, vjp_fn = jax.vjp(attend, *qkv)
        return out, vjp_fn(d_out)
