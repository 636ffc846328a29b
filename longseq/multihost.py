"""Collective operations across the processes of a job. They also work with one process.

Every process must call the collectives in the same order.
"""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longseq.errors import UserError

_MESSAGE_BYTES = 2**14
_MAX_ERROR_LENGTH = 1000


class SynchronizedError(UserError):
    """A UserError that is raised on every process."""


def get_process_index() -> int:
    return jax.process_index()


def is_main_process() -> bool:
    """Whether this is process 0, which writes the files and prints the results."""
    return get_process_index() == 0


def allgather_json(value: Any = None, error_message: str | None = None) -> list[Any]:
    """Returns each process's small JSON `value`. Raises any process's `error_message`."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps([value, error_message and error_message[:_MAX_ERROR_LENGTH]]).ljust(
        _MESSAGE_BYTES
    )
    payloads = multihost_utils.process_allgather(np.frombuffer(text.encode(), np.uint8))
    values, error_messages = zip(
        *(json.loads(payload.tobytes()) for payload in payloads), strict=True
    )
    for process_index, message in enumerate(error_messages):
        if message is not None:
            raise SynchronizedError(
                message if None not in error_messages else f"on process {process_index}: {message}"
            )
    return list(values)


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Ends with a barrier. A UserError or OSError on one process is raised on all of them."""
    try:
        yield
    except (UserError, OSError) as error:
        if not isinstance(error, SynchronizedError):
            allgather_json(error_message=str(error))
        raise
    allgather_json()


def require_same_values(values: dict[str, Any]) -> None:
    main_checksums, *peer_checksums = allgather_json(
        {key: zlib.crc32(repr(x).encode()) for key, x in values.items()}
    )
    for process_index, checksums in enumerate(peer_checksums, 1):
        for key in main_checksums:
            if checksums.get(key) != main_checksums[key]:
                raise SynchronizedError(f"{key} differs between processes 0 and {process_index}")


def get_local_batch_indices(sharding: NamedSharding, batch_size: int) -> list[int]:
    """Returns the indices in the global batch that this process's devices hold."""
    shard_slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    indices = range(batch_size)
    return sorted({i for (batch_slice,) in shard_slices for i in indices[batch_slice]})  # type: ignore[misc]


def device_put_global(arrays: Any, shardings: Any) -> Any:
    """Shards arrays that are replicated on every host, without cross-host transfers."""

    def put_array(x: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(put_array, arrays, jax.tree.broadcast(shardings, arrays))


def allgather_to_host(arrays: Any) -> Any:
    """Gathers sharded arrays to every host's memory, one array at a time."""
    return jax.tree.map(lambda x: multihost_utils.process_allgather(x, tiled=True), arrays)


def allreduce_max_async(mesh: Mesh, values: list[int]) -> Callable[[], list[int]]:
    """Starts an elementwise maximum over processes. Returns a function that waits for it."""
    if jax.process_count() == 1:
        return lambda: values
    local_values = np.tile(np.array(values, np.int32), (len(mesh.local_devices), 1))
    global_values = jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec(mesh.axis_names)), local_values
    )
    result = _reduce_max(global_values)
    return lambda: np.asarray(result).tolist()


@jax.jit
def _reduce_max(values: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(values.max(0), PartitionSpec())
