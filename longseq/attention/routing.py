"""Content-based routing: nearest-centroid assignment and an invertible sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from longseq.kernels import Span


def l2_normalize(x: Float[Array, "... E"]) -> Float[Array, "... E"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-24))


def make_random_centroids(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Samples with NumPy's legacy generator, whose stream is stable across releases."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def find_nearest_centroid(
    x: Float[Array, "... L E"], centroids: Float[Array, "... P E"], mask: Bool[Array, "... L"]
) -> Int[Array, "... L"]:
    """Returns the centroid index by cosine similarity. Padding gets P, which sorts last."""
    x, centroids = jax.lax.stop_gradient((x, centroids))
    similarity = jnp.einsum("...LE,...PE->...LP", x, l2_normalize(centroids), precision="highest")
    return jnp.where(mask, similarity.argmax(-1), centroids.shape[-2])


@jax.custom_vjp
def _permute(x: Array, order: Array, inverse: Array) -> Array:
    return jax.vmap(lambda sequence, order: sequence.at[order].get(mode="promise_in_bounds"))(
        x, order
    )


# The transpose of a gather is a scatter, which is slower than the inverse gather.
_permute.defvjp(
    lambda x, order, inverse: (_permute(x, order, inverse), (inverse, order)),
    lambda orders, cotangent: (_permute(cotangent, *orders), None, None),
)


class SortPermutation(NamedTuple):
    """The permutation of a stable sort by cluster id.

    Attributes:
      ids: the ids, sorted.
      order: for each sorted index, the original position.
      inverse: for each position, its sorted index.
    """

    ids: Int[Array, "B L"]
    order: Int[Array, "B L"]
    inverse: Int[Array, "B L"]

    @classmethod
    def from_ids(cls, ids: Int[Array, "B L"]) -> "SortPermutation":
        order = jnp.argsort(ids, stable=True)
        return cls(jnp.take_along_axis(ids, order, 1), order, jnp.argsort(order))

    def sort(self, x: Shaped[Array, "B L ..."]) -> Shaped[Array, "B L ..."]:
        return _permute(x, self.order, self.inverse)

    def unsort(self, x: Shaped[Array, "B L ..."]) -> Shaped[Array, "B L ..."]:
        return _permute(x, self.inverse, self.order)

    def get_cluster_ranges(self) -> Span:
        """Returns, for each sorted index, the index range of its cluster."""
        search = jax.vmap(jnp.searchsorted)
        return Span(search(self.ids, self.ids), search(self.ids, self.ids + 1))
