"""Reductions over the tokens of each document. D is the number of documents in a batch."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from longseq.kernels import MASK_VALUE


class Documents:
    """One document in each sequence."""

    def flatten_documents(self, x: Array) -> Shaped[Array, "D ..."]:
        """Converts a batch's array with an entry for each document."""
        return x

    def compute_sum(self, x: Shaped[Array, "B L ..."]) -> Shaped[Array, "D ..."]:
        return x.sum(1)

    def compute_logsumexp(self, x: Float[Array, "B L"]) -> Float[Array, "D"]:
        return jax.nn.logsumexp(x, 1)

    def get_first(self, x: Shaped[Array, "B L ..."]) -> Shaped[Array, "D ..."]:
        return x[:, 0]

    def set_first(self, x: Float[Array, "B L"], values: Float[Array, "D"]) -> Array:
        return jnp.concatenate([values[:, None], x[:, 1:]], 1)

    def select_at_min(self, x: Float[Array, "B L"], costs: Float[Array, "B L"]) -> Array:
        """Returns `x` at each document's first minimum of `costs`."""
        return jnp.take_along_axis(x, costs.argmin(1)[:, None], 1)[:, 0]


@dataclasses.dataclass(frozen=True)
class PackedDocuments(Documents):
    """Up to S documents in each sequence, so D is B * S. An unused one has no token.

    Attributes:
      indices: each token's index into `starts`, or -1.
    """

    indices: Int[Array, "B L"]
    starts: Int[Array, "B S"]

    def flatten_documents(self, x: Shaped[Array, "B S ..."]) -> Array:
        return jax.lax.collapse(x, 0, 2)

    def compute_sum(self, x: Array) -> Array:
        return self._reduce(jax.ops.segment_sum, x.astype(jnp.int32) if x.dtype == bool else x)

    def compute_logsumexp(self, x: Array) -> Array:
        x = jnp.where(self.indices < 0, MASK_VALUE, x)
        maxima = self._reduce(jax.ops.segment_max, jax.lax.stop_gradient(x)).clip(MASK_VALUE)
        sums = self.compute_sum(jnp.exp(x - self._broadcast(maxima)))
        return maxima + jnp.log(jnp.where(sums > 0, sums, 1))

    def get_first(self, x: Array) -> Array:
        return self.flatten_documents(jax.vmap(lambda x, starts: x[starts])(x, self.starts))

    def set_first(self, x: Array, values: Array) -> Array:
        is_first = self._broadcast(self.starts) == jnp.arange(x.shape[1])
        return jnp.where(is_first, self._broadcast(values), x)

    def select_at_min(self, x: Array, costs: Array) -> Array:
        costs, last_index = jax.lax.stop_gradient(costs), x.shape[1] - 1
        is_min = costs == self._broadcast(self._reduce(jax.ops.segment_min, costs))
        candidates = jnp.where(is_min, jnp.arange(x.shape[1]), last_index)
        indices = self._reduce(jax.ops.segment_min, candidates).clip(max=last_index)
        return jnp.take_along_axis(x, indices.reshape(self.starts.shape), 1).ravel()

    def _reduce(self, segment_fn: Callable[..., Array], x: Array) -> Array:
        reduce_rows = jax.vmap(lambda x, indices: segment_fn(x, indices, self.starts.shape[1]))
        return self.flatten_documents(reduce_rows(x, self.indices))

    def _broadcast(self, values: Array) -> Array:
        return jnp.take_along_axis(values.reshape(self.starts.shape), self.indices.clip(0), 1)


def find_documents(batch: Mapping[str, Array]) -> Documents:
    if "segment_ids" not in batch:
        return Documents()
    return PackedDocuments(batch["segment_ids"] - 1, batch["document_starts"])
