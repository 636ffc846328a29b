"""Tokenizes a corpus in constant memory, memory-maps it from the cache, and splits it."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from longseq.data import parts
from longseq.data.documents import read_document_chunks
from longseq.data.records import DataSource
from longseq.data.table import Columns, Table
from longseq.data.tokenizers.base import Tokenizer
from longseq.errors import UserError

TOKENS_FILE, OFFSETS_FILE, SUMMARY_FILE = "tokens.bin", "offsets.bin", "summary.json"
# From this many files on, each is read by only one host. Fewer would make too coarse parts.
_MIN_SHARDED_FILE_COUNT = 16
_MAX_FILE_SHARD_COUNT = 256

_log = logging.getLogger(__name__)


def get_token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype(np.uint16 if tokenizer.size <= 2**16 else np.int32)


def _split_source(source: DataSource) -> list[DataSource]:
    """The shards depend only on the data, so a build resumes on any number of hosts."""
    if source.is_tfds or len(files := source.find_files()) < _MIN_SHARDED_FILE_COUNT:
        return source.split_tfds(parts.PART_CHARACTERS)
    step = math.ceil(len(files) / _MAX_FILE_SHARD_COUNT)
    groups = (tuple(files[start : start + step]) for start in range(0, len(files), step))
    return [dataclasses.replace(source, shard=group) for group in groups]


def _encode_chunks(tokenizer: Tokenizer, chunks: list[tuple[bool, str]]) -> Columns:
    is_first, texts = zip(*chunks, strict=True)
    token_ids = tokenizer.encode(list(texts))
    return {
        "tokens": [np.concatenate(token_ids).astype(get_token_dtype(tokenizer))],
        "length": np.array(list(map(len, token_ids))),
        "is_first": np.array(is_first),
        "text_bytes": np.array([sum(len(text.encode()) for text in texts)]),
    }


def _write_corpus(
    source: DataSource, dtype: np.dtype, tables: Iterable[Table], directory: Path
) -> None:
    """Omits the documents that have no token."""
    token_count, text_bytes, last_offset = 0, 0, -1
    files = [directory / TOKENS_FILE, directory / OFFSETS_FILE]
    with files[0].open("wb") as tokens, files[1].open("wb") as offsets:
        for table in (x for x in tables if x.buffers):
            tokens.write(table.buffers[f"tokens.{dtype.name}"])
            starts = token_count + np.r_[0, table.get_integers("length").cumsum()]
            document_starts = np.unique(starts[:-1][table.get_integers("is_first") > 0])
            offsets.write(document_starts[document_starts > last_offset].tobytes())
            token_count, last_offset = starts[-1], document_starts.max(initial=last_offset)
            text_bytes += int(table.get_integers("text_bytes").sum())
        if token_count > last_offset:
            offsets.write(np.int64(token_count).tobytes())
    if not token_count:
        cause = "tokenization produced 0 tokens" if text_bytes else "holds no text"
        raise UserError(f"{source}: {cause}")
    summary = {"text_bytes": text_bytes, "digest": _compute_digest(files)}
    (directory / SUMMARY_FILE).write_text(json.dumps(summary))


def _compute_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Concatenated token ids of all documents, without separators.

    Attributes:
      tokens: all ids; uint16 where the vocabulary allows, else int32.
      offsets: the start index of each document in `tokens`, followed by len(tokens).
      text_bytes: the size of all text in UTF-8.
      digest: SHA-256 of tokens and offsets, independent of file paths and timestamps.
    """

    tokens: np.ndarray
    offsets: np.ndarray
    text_bytes: int
    digest: str

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get_document(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return np.array(self.tokens[self.offsets[index] : self.offsets[index + 1]], np.int32)


def tokenize_corpus(source: DataSource, tokenizer: Tokenizer) -> Corpus:
    """Collective: all hosts must call it."""

    def list_parts() -> Iterator[parts.Part]:
        encode, shards = functools.partial(_encode_chunks, tokenizer), _split_source(source)
        return parts.iterate_parts(source, read_document_chunks, lambda x: x[1:], encode, shards)

    key = [source.compute_cache_key(), tokenizer.fingerprint]
    write = functools.partial(_write_corpus, source, get_token_dtype(tokenizer))
    directory = parts.build_from_parts("tokens", key, f"Tokenizing {source}", list_parts, write)
    corpus = Corpus(
        tokens=np.memmap(directory / TOKENS_FILE, get_token_dtype(tokenizer), "r"),
        offsets=np.memmap(directory / OFFSETS_FILE, np.int64, "r"),
        **json.loads((directory / SUMMARY_FILE).read_bytes()),
    )
    _log.info("%s: %d documents, %d tokens", source, len(corpus), len(corpus.tokens))
    return corpus


class JoinedSequences:
    """Documents joined with `separator` and split into sequences of `length` tokens.

    Each epoch starts at a random offset and wraps around, so the sequence boundaries change,
    no token is dropped and no sequence needs padding.
    """

    def __init__(self, corpus: Corpus, length: int, separator: int) -> None:
        self._tokens = np.asarray(corpus.tokens)
        self._separator = separator
        self._separator_positions = np.asarray(corpus.offsets[1:]) + np.arange(len(corpus))
        self._total_length = len(corpus.tokens) + len(corpus)
        self._length = min(length, self._total_length)

    def __len__(self) -> int:
        return -(-self._total_length // self._length)

    def get_sequence(self, index: int, epoch: int, seed: int) -> np.ndarray:
        start = range(len(self))[index] * self._length
        if len(self) > 1:  # A corpus that fits in one sequence is not rotated.
            start += int(np.random.default_rng([seed, epoch]).integers(self._total_length))
        positions = np.arange(start, start + self._length) % self._total_length
        documents = np.searchsorted(self._separator_positions, positions)
        sequence = self._tokens.take(positions - documents, mode="clip").astype(np.int32)
        sequence[positions == self._separator_positions[documents]] = self._separator
        return sequence


class DocumentChunks:
    """Each document, with any `suffix`, in chunks of `length` tokens and one shorter remainder.

    Attributes:
      lengths: the length of each chunk.
    """

    def __init__(self, corpus: Corpus, length: int, suffix: Sequence[int] = ()) -> None:
        self._corpus, self._length, self._suffix = corpus, length, np.array(suffix, np.int32)
        full_counts, remainders = np.divmod(np.diff(corpus.offsets) + len(suffix) - 1, length)
        self._stops = np.cumsum(full_counts + 1)
        self.lengths = np.full(self._stops[-1], length, np.int32)
        self.lengths[self._stops - 1] = remainders + 1

    def __len__(self) -> int:
        return len(self.lengths)

    def get_chunk(self, index: int, epoch_seed: Sequence[int] | None = None) -> np.ndarray:
        """The remainder is the document's end. `epoch_seed` moves it to a random boundary."""
        document = int(np.searchsorted(self._stops, index, "right"))
        first_index = int(self._stops[document - 1]) if document else 0
        last_index = int(self._stops[document]) - 1
        remainder_index = last_index
        if epoch_seed is not None and first_index < last_index:
            rng = np.random.default_rng([*epoch_seed, document])
            remainder_index = int(rng.integers(first_index, last_index + 1))
        first, end = self._corpus.offsets[document : document + 2].tolist()
        start = first + self._length * (
            (remainder_index if index == last_index else index) - first_index
        )
        if remainder_index <= index < last_index:
            start += int(self.lengths[last_index])
        stop = start + int(self.lengths[index])
        tokens = self._corpus.tokens[start : min(stop, end)]
        return np.concatenate([tokens, self._suffix[: max(stop - end, 0)]], dtype=np.int32)
