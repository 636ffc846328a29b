"""Reduces an encoder's hidden states to one vector for each document."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Float

from longseq.kernels.pattern import mask_padding
from longseq.models.documents import Documents, find_documents
from longseq.models.layouts import EncoderOutput

POOLING_MODES = "cls", "mean"


def pool_states(
    encoded: EncoderOutput, batch: Mapping[str, Array], pooling: str, weight_windows: bool = True
) -> Float[Array, "D E"]:
    """`pooling` is "mean", or "cls" for the first token: the mean of its copies in all windows.

    With `weight_windows`, a copy is weighted by the length of its window.
    """
    documents = find_documents(batch)
    if pooling == "mean":
        return _compute_weighted_mean(documents, encoded.hidden_states, batch["mask"])
    if encoded.window_starts and weight_windows:
        return _compute_weighted_mean(documents, *encoded.window_starts)
    return documents.get_first(encoded.hidden_states)


def _compute_weighted_mean(
    documents: Documents, states: Float[Array, "B N E"], weights: Array
) -> Float[Array, "D E"]:
    weights = weights.astype(jnp.float32)
    total = documents.compute_sum(mask_padding(states, weights > 0) * weights[..., None])
    return (total / jnp.maximum(documents.compute_sum(weights), 1)[:, None]).astype(states.dtype)
