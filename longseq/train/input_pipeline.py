"""Builds globally sharded batches. Each host loads only the examples of its local devices."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from longseq import multihost, sharding
from longseq.data.batches import Stream, iterate_batches
from longseq.tasks.task import Batch, Example


class MultiHostIterator:
    """Synchronizes the batch shapes and the termination signal across hosts.

    `prefetch` starts the all-reduce before a step is dispatched and `get_batch` waits for it
    afterwards, so it overlaps with the step.
    """

    def __init__(self, stream: Stream, mesh: Mesh, batch_size: int, step: int) -> None:
        self._mesh, self._batch_size = mesh, batch_size
        self._sharding = sharding.get_batch_sharding(mesh)
        local_indices = multihost.get_local_batch_indices(self._sharding, batch_size)
        self._batches = iterate_batches(stream, batch_size, step, local_indices)

    def prefetch(self, signal_number: int = 0) -> None:
        self._local_batch: Example = next(self._batches)
        sizes = itertools.chain.from_iterable(x.shape[1:] for x in self._local_batch.values())
        self._wait_for_maxima = multihost.allreduce_max_async(self._mesh, [signal_number, *sizes])

    def get_batch(self) -> tuple[Batch, int]:
        """Returns the prefetched batch, and the highest signal number of any host (0 if none)."""
        signal_number, *max_sizes = self._wait_for_maxima()
        sizes = iter(max_sizes)
        batch = {name: self._make_global_array(x, sizes) for name, x in self._local_batch.items()}
        return batch, signal_number

    def _make_global_array(self, local_array: np.ndarray, sizes: Iterator[int]) -> jax.Array:
        local_array = np.pad(
            local_array, [(0, 0), *((0, next(sizes) - size) for size in local_array.shape[1:])]
        )
        shape = self._batch_size, *local_array.shape[1:]
        return jax.make_array_from_process_local_data(self._sharding, local_array, shape)

    def close(self) -> None:
        self._batches.close()
