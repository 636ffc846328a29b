"""Tokenizer backed by a Hugging Face tokenizer.json."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from longseq.data.tokenizers.base import Tokenizer, Tokens

JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"

# Of the padding, start, end and mask tokens, in order of precedence. <mask_2> is Pegasus's.
_CONTROL_TOKEN_NAMES = (
    ("[PAD]", "<pad>"),
    ("[CLS]", "<s>"),
    ("[SEP]", "</s>"),
    ("[MASK]", "<mask>", "<mask_2>"),
)
_DEFAULT_END_TOKENS = "</s>", "[SEP]", "<|endoftext|>"


class HubTokenizer(Tokenizer):
    """A decoder's lacks a control token or only prepends one. Its `eos_token` ends a text.

    Attributes:
      template_ids: the ids that Transformers puts before a text and after it.
    """

    def __init__(self, serialized: bytes, eos_token: str | None = None) -> None:
        self._serialized = serialized
        parsed = json.loads(serialized)
        added_tokens = parsed.get("added_tokens", [])
        special_by_name = {
            token["content"]: token["id"] for token in added_tokens if token["special"]
        }
        backend = _load_backend(serialized)
        probe = backend.encode("a")
        leading_count = next((n for n, x in enumerate(probe.special_tokens_mask) if not x), 0)
        template = backend.encode("").ids
        self.template_ids = template[:leading_count], template[leading_count:]
        control_ids = self._assign_control_ids(special_by_name, eos_token)
        self.fingerprint = hashlib.sha256(serialized + (self._eos_token or "").encode()).hexdigest()
        # Tokens with special=True are encoded as plain text; other added tokens are matched.
        for token in added_tokens:
            token["special"] = token["id"] in control_ids
        self._tokenizer = backend = _load_backend(json.dumps(parsed).encode())
        backend.encode_special_tokens = True
        self.size = max(
            backend.get_vocab_size(False), max(token["id"] for token in added_tokens) + 1
        )
        self.special_ids = np.array(sorted(special_by_name.values()), np.int32)
        self.pair_separators = max(backend.num_special_tokens_to_add(True) - 2, 1)
        self.is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
        # A unigram model would match control tokens in text, so remap them to the unknown id.
        self._id_remap = np.arange(self.size, dtype=np.int32)
        unknown_id = special_by_name.get("<unk>", special_by_name.get("[UNK]", self.pad_id))
        self._id_remap[np.array(control_ids, int)] = unknown_id
        self.lacks_newline = unknown_id in backend.encode("\n", add_special_tokens=False).ids
        self.pair_type_id = max(backend.encode("", "").type_ids, default=1)

    def __reduce__(self) -> tuple:
        return _restore_tokenizer, (self._serialized, self._eos_token)

    def _assign_control_ids(self, ids_by_name: dict[str, int], eos_token: str | None) -> list[int]:
        """Sets the four control ids, and returns those that a text must not produce."""

        def find_id(names: Sequence[str]) -> int | None:
            return next((ids_by_name[name] for name in names if name in ids_by_name), None)

        pad_id, cls_id, sep_id, self.mask_id = map(find_id, _CONTROL_TOKEN_NAMES)
        (leading_ids, trailing_ids), self._eos_token = self.template_ids, None
        is_decoder = self.mask_id is None or (eos_token and leading_ids and not trailing_ids)
        if not is_decoder and len(template := leading_ids + trailing_ids) == 1:
            # Pegasus, whose decoder starts with padding.
            self.add_bos_token, cls_id, sep_id = False, pad_id, template[0]
        if is_decoder or pad_id is None or cls_id is None or sep_id is None:
            names = [eos_token] if eos_token else _DEFAULT_END_TOKENS
            if (sep_id := find_id(names)) is None:
                raise ValueError(f"it has no special token {' or '.join(names)} to end a text")
            self._eos_token = next(name for name in names if name in ids_by_name)
            cls_id = leading_ids[0] if leading_ids else sep_id
            pad_id = sep_id if pad_id is None else pad_id
        self.pad_id, self.cls_id, self.sep_id = pad_id, cls_id, sep_id
        # A decoder's chat format is written with its special tokens, so those are matched in text.
        return [] if self._eos_token else [pad_id, cls_id, sep_id, self.require_mask_id()]

    @functools.cached_property
    def word_starts(self) -> np.ndarray:  # type: ignore[override]
        (prefix_id,) = self.encode(["a"])[0][-1:].tolist()
        pairs = self._tokenizer.decode_batch([[prefix_id, id_] for id_ in range(self.size)])
        start = len(self.decode([prefix_id]))
        is_special = np.isin(np.arange(self.size), self.special_ids)
        return np.array([pair[start : start + 1].isspace() for pair in pairs]) & ~is_special

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch_fast(
            self._replace_newlines(texts), add_special_tokens=False
        )
        return [self._id_remap[encoding.ids] for encoding in encoded]

    def encode_with_offsets(self, texts: list[str]) -> list[Tokens]:
        encoded = self._tokenizer.encode_batch(
            self._replace_newlines(texts), add_special_tokens=False
        )
        return [
            Tokens.from_sequences(self._id_remap[encoding.ids], encoding.offsets)
            for encoding in encoded
        ]

    def id_to_token(self, id_: int) -> str:
        return str(self._tokenizer.id_to_token(id_))

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        ids = np.asarray(ids, np.int32)
        text = self._tokenizer.decode(ids[~np.isin(ids, self.special_ids)].tolist())
        return text if self.add_bos_token else text.replace("<n>", "\n")  # Pegasus's line end.

    def save(self, directory: Path) -> None:
        (directory / JSON_FILE).write_bytes(self._serialized)
        if self._eos_token:
            (directory / CONFIG_FILE).write_text(json.dumps({"eos_token": self._eos_token}) + "\n")


@functools.lru_cache(1)
def _restore_tokenizer(serialized: bytes, eos_token: str | None) -> HubTokenizer:
    """A worker process receives the tokenizer with each task, and parses it once."""
    return HubTokenizer(serialized, eos_token)


def load_hub_tokenizer(file: Path) -> HubTokenizer:
    """Reads a tokenizer.json, and the `eos_token` of any tokenizer_config.json beside it."""
    config_file = file.parent / CONFIG_FILE
    options = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    return HubTokenizer(file.read_bytes(), get_token_content(options.get("eos_token") or ""))


def get_token_content(token: str | dict[str, Any]) -> str:
    """Transformers saves a token as a string, or as an object with its options."""
    return token if isinstance(token, str) else token["content"]


def _load_backend(serialized: bytes) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_buffer(serialized)
    backend.no_truncation()
    backend.no_padding()
    return backend
