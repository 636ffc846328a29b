"""Loads a saved tokenizer, or trains a SentencePiece BPE tokenizer on a corpus."""

import dataclasses
import heapq
import io
import itertools
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import sentencepiece

from longseq import storage
from longseq.data.cache import get_cached_directory
from longseq.data.documents import read_text_chunks
from longseq.data.readers.files import ReadProgress
from longseq.data.record import normalize_text
from longseq.data.records import DataSource
from longseq.data.tokenizers.base import MARKER_FILE, ByteTokenizer, Tokenizer
from longseq.data.tokenizers.huggingface import JSON_FILE, load_hub_tokenizer
from longseq.data.tokenizers.sentencepiece import (
    MODEL_FILE,
    SPACE_SYMBOL,
    SPECIAL_TOKENS,
    SentencePieceTokenizer,
)
from longseq.errors import SettingError, UserError, require
from longseq.progress import create_progress_bar

BYTES = "bytes"
SAMPLE_CHARACTERS = 50_000_000
# TFDS has random access, so only this much of a split is decoded. Not all of it is text.
_TFDS_SAMPLE_BYTES = 8 * SAMPLE_CHARACTERS

_LOADERS: dict[str, Callable[[Path], Tokenizer]] = {
    MODEL_FILE: lambda file: SentencePieceTokenizer(file.read_bytes()),
    JSON_FILE: load_hub_tokenizer,
    MARKER_FILE: lambda _: ByteTokenizer(),
}

_SIZE_KEY = "model.vocab_size"
_RESERVED_TOKEN_COUNT = 256 + len(SPECIAL_TOKENS) + 2  # Bytes, specials, <pad> and <unk>.
_SENTENCE_CHARACTERS = 32_768
# The trainer takes the first for a space, and skips any sentence that holds the second.
_RESERVED = re.compile(f"[{SPACE_SYMBOL}\u2585]")

_log = logging.getLogger(__name__)


def load_tokenizer(path: str | Path) -> Tokenizer:
    """Loads "bytes", a tokenizer's file, or the one in a tokenizer, model or run directory."""
    if path == BYTES:
        return ByteTokenizer()
    root = storage.resolve_path(path)
    directories = root, root / "model"
    candidates = [root, *(directory / name for directory in directories for name in _LOADERS)]
    try:
        file = next((file for file in candidates if file.is_file()), None)
        if file is None:
            raise UserError(
                f"{path}: is neither a tokenizer file nor a directory with {MODEL_FILE}"
            )
        return _LOADERS.get(file.name, _LOADERS[MODEL_FILE])(file)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    except RuntimeError:
        raise UserError(f"{file}: is not a SentencePiece model, or is damaged") from None
    except (ValueError, KeyError, AttributeError) as error:
        raise UserError(f"{file}: cannot be used as a tokenizer: {error}") from None


def train_tokenizer(
    source: DataSource,
    vocab_size: int,
    read_texts: Callable[[DataSource], Iterable[str]] = read_text_chunks,
    other_sources: Sequence[DataSource] = (),
) -> Tokenizer:
    """A lossless BPE vocabulary of at most `vocab_size` tokens. Training is deterministic.

    Args:
      read_texts: yields a source's texts. The cache identifies it by its qualified name.
    """
    sources = source, *other_sources
    require(
        _RESERVED_TOKEN_COUNT < vocab_size < 2**31,
        _SIZE_KEY,
        f"must be above {_RESERVED_TOKEN_COUNT} (the bytes and special tokens) and below 2**31, "
        f"got {vocab_size}",
    )

    def read_chunks(source: DataSource) -> Iterator[str]:
        progress = ReadProgress()
        source = dataclasses.replace(source.subsample_tfds(_TFDS_SAMPLE_BYTES), progress=progress)
        with create_progress_bar(f"Sampling {source}", 1) as bar:
            for text in read_texts(source):
                yield normalize_text(text)
                bar.update(progress.get_fraction() - bar.n)

    def build_tokenizer(directory: Path) -> None:
        _log.info("Training a vocabulary of up to %d pieces on %s", vocab_size, source)
        chunks = itertools.chain.from_iterable(map(read_chunks, sources))
        sentences = (
            _RESERVED.sub(" ", chunk[start : start + _SENTENCE_CHARACTERS])
            for chunk in chunks
            for start in range(0, len(chunk), _SENTENCE_CHARACTERS)
        )
        sample = sample_uniformly(sentences, SAMPLE_CHARACTERS)
        if not sample:
            raise UserError(f"{source}: holds no text")
        SentencePieceTokenizer(_train_bpe(sample, vocab_size)).save(directory)

    key = [
        vocab_size,
        read_texts.__qualname__,
        *([x.compute_cache_key(), x.renamed_fields] for x in sources),
    ]
    # The result is small and deterministic, so skip the upload, on which hosts would race.
    return load_tokenizer(get_cached_directory("tokenizers", key, build_tokenizer, upload=False))


def sample_uniformly(texts: Iterable[str], max_characters: int) -> list[str]:
    """Seeded single-pass reservoir sample with a total length of at most `max_characters`."""
    rng = random.Random(0)
    heap: list[tuple[float, str]] = []
    character_count, cutoff = 0, 0.0
    for text in texts:
        # Without the cutoff, evicting a long text would bias the sample toward short texts.
        if (priority := rng.random()) < cutoff:
            continue
        heapq.heappush(heap, (priority, text))
        character_count += len(text)
        while character_count > max_characters:
            cutoff, dropped = heapq.heappop(heap)
            character_count -= len(dropped)
    return [text for _, text in heap]


def _train_bpe(sentences: list[str], vocab_size: int) -> bytes:
    proto = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=proto,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            max_sentence_length=4 * _SENTENCE_CHARACTERS,  # In bytes; longer ones are skipped.
            # These five options make decode(encode(text)) == text.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            pad_id=0,
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            control_symbols=list(SPECIAL_TOKENS),
            minloglevel=2,
        )
    except RuntimeError as error:
        match = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        if not match:
            raise
        message = f"must be at least {match[1]} for this corpus's alphabet, got {vocab_size}"
        raise SettingError(_SIZE_KEY, message) from None
    return proto.getvalue()
