"""Splits inference into blocks of consecutive records, which bounds its memory."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

from longseq import hardware
from longseq.progress import create_progress_bar

# Tokens in a block: 32 batches on a CPU, and 256 on each of up to 4 accelerators.
_CPU_BLOCK_TOKENS, _ACCELERATOR_BLOCK_TOKENS, _MAX_BLOCK_TOKENS = 2**15, 2**23, 2**25
# A shorter input costs as much as this, since it is padded and has a record.
_MIN_RECORD_TOKENS = 32

T = TypeVar("T")


def map_blocks(
    compute: Callable[[range], T], token_counts: np.ndarray, description: str, start: int = 0
) -> Iterator[T]:
    """Yields `compute(indices)` for the records from `start` on, and shows the progress.

    Starting at the end of a block gives the same later blocks, and so the same batches.
    """
    device_tokens = _CPU_BLOCK_TOKENS if hardware.is_cpu_target() else _ACCELERATOR_BLOCK_TOKENS
    block_tokens = min(device_tokens * jax.device_count(), _MAX_BLOCK_TOKENS)
    offsets = np.r_[0, token_counts.clip(_MIN_RECORD_TOKENS).cumsum()]
    with create_progress_bar(description, int(offsets[-1]), int(offsets[start])) as bar:
        while start < len(token_counts):
            stop = min(int(offsets.searchsorted(offsets[start] + block_tokens)), len(token_counts))
            yield compute(range(start, stop))
            bar.update(int(offsets[stop] - offsets[start]))
            start = stop
