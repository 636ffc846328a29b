"""Builds a cache entry from parts, on all cores and hosts. Finished parts survive a kill."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from longseq.data import cache, workers
from longseq.data.readers.files import ReadProgress
from longseq.data.records import DataSource
from longseq.data.table import Columns, Table, append_buffers, encode_columns
from longseq.progress import create_progress_bar

# A tokenizer needs up to 200 bytes of memory for each character of a call.
BATCH_CHARACTERS = 2**20
PART_CHARACTERS = 2**22
# The memory of a row without text, in characters.
_ROW_OVERHEAD = 128

T = TypeVar("T")
# Returns the texts that a row needs tokenized.
ListTexts = Callable[[T], Sequence[str]]

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """`compute` yields the part's rows. `progress` is the fraction of the work up to its end."""

    compute: Callable[[], Iterable[Columns]]
    progress: float


def count_characters(rows: Sequence[T], list_texts: ListTexts[T]) -> int:
    texts = {text for row in rows for text in list_texts(row)}
    return sum(map(len, texts)) + _ROW_OVERHEAD * len(rows)


def group_rows(rows: Iterable[T], list_texts: ListTexts[T], size: int) -> Iterator[list[T]]:
    """Yields consecutive rows with at least `size` distinct characters, and then the rest.

    Adjacent rows with the same longest text stay together, so that it is tokenized once.
    """
    group: list[T] = []
    group_texts: set[str] = set()
    group_size = 0
    for row in rows:
        texts = list_texts(row)
        if group_size >= size and (
            max(texts, key=len) not in group_texts or len(group) * _ROW_OVERHEAD >= size
        ):
            yield group
            group, group_texts, group_size = [], set(), 0
        group.append(row)
        group_size += _ROW_OVERHEAD + sum(map(len, set(texts) - group_texts))
        group_texts.update(texts)
    if group:
        yield group


def iterate_parts(
    source: DataSource,
    read_rows: Callable[[DataSource], Iterable[T]],
    list_texts: ListTexts[T],
    encode_rows: Callable[[list[T]], Columns],
    shards: list[DataSource],
) -> Iterator[Part]:
    """Each of the `shards` of `source` is a part, which only its builder reads.

    Without shards, every host reads the rows, and only `encode_rows` is divided between them.
    """

    def encode_batches(rows: Iterable[T]) -> Iterator[Columns]:
        return map(encode_rows, group_rows(rows, list_texts, BATCH_CHARACTERS))

    def encode_shard(shard: DataSource) -> Iterator[Columns]:
        return encode_batches(read_rows(shard))

    for number, shard in enumerate(shards, 1):
        yield Part(functools.partial(encode_shard, shard), number / len(shards))
    if not shards:
        progress = ReadProgress()
        rows = read_rows(dataclasses.replace(source, progress=progress))
        for group in group_rows(rows, list_texts, PART_CHARACTERS):
            yield Part(functools.partial(encode_batches, group), progress.get_fraction())


def build_from_parts(
    kind: str,
    key: object,
    description: str,
    list_parts: Callable[[], Iterable[Part]],
    combine: Callable[[Iterator[Table], Path], None],
    uses_processes: bool = True,
) -> Path:
    """Returns the cache entry that `combine` writes. Collective: all hosts must call it.

    Hosts that share a cache build every n-th part. Each other host builds all of them.

    Args:
      uses_processes: whether to pickle the parts for worker processes, if there are several.
    """
    from longseq import multihost

    parts_kind = f"parts/{cache.get_entry_name(kind, key)}"

    def build_parts(shard_index: int, shard_count: int) -> int:
        """Returns the number of parts, in all shards."""
        _log.info("%s, into %s", description, cache.get_cache_root())
        first_parts = list(itertools.islice(parts := iter(list_parts()), 2))
        worker_count = workers.get_worker_count() if uses_processes and first_parts[1:] else 1
        pending: collections.deque[tuple[Future, float]] = collections.deque()
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(create_progress_bar(description, 1))
            pool = stack.enter_context(
                workers.create_process_pool(worker_count)
                if worker_count > 1
                else ThreadPoolExecutor(1)
            )

            def wait_for_parts(max_pending: int) -> None:
                while len(pending) > max_pending:
                    future, progress = pending.popleft()
                    future.result()
                    bar.update(progress - bar.n)

            index = -1
            for index, part in enumerate(itertools.chain(first_parts, parts)):
                if index % shard_count == shard_index and not cache.is_cached(parts_kind, index):
                    future = pool.submit(_build_part, parts_kind, index, part)
                    pending.append((future, part.progress))
                    wait_for_parts(worker_count + 1)
            wait_for_parts(0)
        return index + 1

    def write_entry(directory: Path) -> None:
        has_parts = all(cache.is_cached(parts_kind, index) for index in range(shared_part_count))
        part_count = shared_part_count if shared_part_count and has_parts else build_parts(0, 1)
        parts = (cache.get_built_directory(parts_kind, index) for index in range(part_count))
        combine(map(Table.open, parts), directory)

    is_cached_by_host, shared_part_count = multihost.allgather_json(cache.is_cached(kind, key)), 0
    if len(is_cached_by_host) > 1 and not all(is_cached_by_host):
        shared_part_count = build_parts(multihost.get_process_index(), len(is_cached_by_host))
        multihost.allgather_json()
    directory = cache.get_cached_directory(kind, key, write_entry, multihost.is_main_process())
    if not all(is_cached_by_host):
        multihost.allgather_json()
        cache.remove_entries(parts_kind, include_remote=multihost.is_main_process())
    return directory


def _build_part(kind: str, index: int, part: Part) -> None:
    def write_part(directory: Path) -> None:
        for columns in part.compute():
            append_buffers(directory, encode_columns(columns))

    cache.get_cached_directory(kind, index, write_part)
