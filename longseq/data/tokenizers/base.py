"""The Tokenizer interface, offset mapping to unnormalized text, and the UTF-8 byte tokenizer."""

import abc
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from longseq.data.record import normalize_text
from longseq.errors import UserError


class Tokens(NamedTuple):
    """Token ids and their [start, end) character offsets."""

    ids: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_sequences(cls, ids: Any, offsets: Any) -> "Tokens":
        return cls(np.asarray(ids, np.int32), np.asarray(offsets, np.int32).reshape(-1, 2))


class Tokenizer(abc.ABC):
    """Encodes text to token ids, and decodes ids to text.

    Attributes:
      size: the number of ids, special ones included.
      cls_id, sep_id: start and end a text. A decoder's tokenizer may use one id for both.
      mask_id: None in a decoder's tokenizer, which cannot be used for masked LM.
      special_ids: the ids of the special tokens.
      word_starts: for each id, whether its token begins a new word.
      fingerprint: differs between any two tokenizers that encode differently.
      pair_separators: the number of [SEP] tokens between a question and its context.
      add_bos_token: False for Pegasus, whose inputs have only an EOS token.
      lacks_newline: a newline would be the unknown token, so it is encoded as a space.
    """

    size: int
    pad_id: int
    cls_id: int
    sep_id: int
    mask_id: int | None
    special_ids: np.ndarray
    word_starts: np.ndarray
    fingerprint: str
    pair_separators: int = 1
    add_bos_token: bool = True
    lacks_newline: bool = False

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The int32 ids of each text. No control token is added; only a decoder's are matched."""

    @abc.abstractmethod
    def encode_with_offsets(self, texts: list[str]) -> list[Tokens]:
        """All tokens of a multi-token character get the offsets of that character."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """The text of the ids, without special tokens."""

    @abc.abstractmethod
    def save(self, directory: Path) -> None:
        """Writes the tokenizer's file into `directory`."""

    def require_mask_id(self) -> int:
        if self.mask_id is None:
            raise UserError("masked LM requires a tokenizer with a [MASK] or <mask> token")
        return self.mask_id

    def _replace_newlines(self, texts: list[str]) -> list[str]:
        return [text.replace("\n", " ") for text in texts] if self.lacks_newline else texts

    def decode_with_special_tokens(self, ids: Sequence[int] | np.ndarray) -> str:
        """As `decode`, with the special ids shown."""
        names = dict.fromkeys(self.special_ids.tolist(), "[UNK]") | {self.pad_id: "[PAD]"}
        names |= {self.cls_id: "[CLS]", self.sep_id: "[SEP]"}
        names |= {} if self.mask_id is None else {self.mask_id: "[MASK]"}
        runs = itertools.groupby(map(int, ids), names.__contains__)
        return "".join(
            "".join(map(names.__getitem__, run)) if is_special else self.decode(list(run))
            for is_special, run in runs
        )

    @functools.cached_property
    def non_special_ids(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.size, dtype=np.int32), self.special_ids)

    @functools.cached_property
    def word_ends(self) -> np.ndarray:
        """For each id, whether the next token always begins a new word."""
        ends = np.ones(self.size, bool)
        ends[self.non_special_ids] = [
            self.decode([id_])[-1:].isspace() for id_ in self.non_special_ids.tolist()
        ]
        return ends


# Spans that normalization may change. It never crosses their boundaries.
_NORMALIZABLE = re.compile(r"\r\n?|[^\r\n]?[^\x00-\x7f]+")


def tokenize_with_offsets(texts: list[str], tokenizer: Tokenizer) -> list[Tokens]:
    normalized_texts = [normalize_text(text) for text in texts]
    encoded = tokenizer.encode_with_offsets(normalized_texts)
    return [
        tokens if text == normalized else Tokens(tokens.ids, _get_raw_offsets(text)[tokens.offsets])
        for text, normalized, tokens in zip(texts, normalized_texts, encoded, strict=True)
    ]


def _get_raw_offsets(text: str) -> np.ndarray:
    """Maps each offset in the normalized text, including its end, to the offset in `text`."""
    raw_offsets: list[int] = []
    run_end = 0
    for run in _NORMALIZABLE.finditer(text):
        raw_offsets += range(run_end, run.start())
        start, run_end = run.span()
        for end in range(start + 1, run_end + 1):
            if end == run_end or _is_normalization_boundary(text[start:end], text[end]):
                raw_offsets += [start] * len(normalize_text(text[start:end]))
                start = end
    return np.array([*raw_offsets, *range(run_end, len(text) + 1)], np.int32)


def _is_normalization_boundary(prefix: str, character: str) -> bool:
    """False before a combining mark, since NFC may reorder it with a later mark."""
    is_combining = unicodedata.combining(unicodedata.normalize("NFD", character)[0])
    return not is_combining and normalize_text(prefix + character) == normalize_text(
        prefix
    ) + normalize_text(character)


MARKER_FILE = "tokenizer.bytes"


class ByteTokenizer(Tokenizer):
    """Four special ids, then the 256 bytes."""

    pad_id, cls_id, sep_id, mask_id = range(4)
    special_ids = np.arange(4, dtype=np.int32)
    size = 4 + 256
    word_starts = np.isin(np.arange(size) - 4, list(b" \t\n"))
    fingerprint = "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) + 4 for text in texts]

    def encode_with_offsets(self, texts: list[str]) -> list[Tokens]:
        encoded = self.encode(texts)
        ends = (np.cumsum((ids - 4) >> 6 != 0b10) for ids in encoded)
        return [
            Tokens.from_sequences(ids, np.c_[end - 1, end])
            for ids, end in zip(encoded, ends, strict=True)
        ]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return bytes(int(id_) - 4 for id_ in ids if id_ >= 4).decode(errors="replace")

    def save(self, directory: Path) -> None:
        (directory / MARKER_FILE).write_text("Ids 4 to 259 are the bytes of UTF-8 text.\n")
