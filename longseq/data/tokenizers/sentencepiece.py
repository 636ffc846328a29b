"""Tokenizer backed by a SentencePiece model, trained by longseq or imported."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from longseq.data.tokenizers.base import Tokenizer, Tokens

MODEL_FILE = "tokenizer.model"
SPECIAL_TOKENS = ("[CLS]", "[SEP]", "[MASK]")
SPACE_SYMBOL = "\u2581"

_Piece = ModelProto.SentencePiece


class SentencePieceTokenizer(Tokenizer):
    """Missing special pieces are appended to the model, so existing ids do not change."""

    def __init__(self, proto: bytes) -> None:
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(proto)  # Validates it.
        model = ModelProto.FromString(proto)
        self.pad_id, self.cls_id, self.sep_id, self.mask_id = (
            _reserve_control_piece(model, name)
            for name in (model.trainer_spec.pad_piece, *SPECIAL_TOKENS)
        )
        self.proto = model.SerializeToString(deterministic=True)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self.proto)
        self.fingerprint = hashlib.sha256(self.proto).hexdigest()
        self.unknown_id = self._processor.unk_id()
        self.lacks_newline = self.unknown_id in self._processor.encode("\n")
        self.size = len(model.pieces)
        piece_types = [piece.type for piece in model.pieces]
        is_special = np.isin(piece_types, (_Piece.CONTROL, _Piece.UNKNOWN, _Piece.UNUSED))
        self.special_ids = np.flatnonzero(is_special).astype(np.int32)
        self.word_starts = np.array(
            [_get_first_character(piece).isspace() for piece in model.pieces]
        )
        self._escapes_space_symbol = (
            model.trainer_spec.byte_fallback and not model.normalizer_spec.add_dummy_prefix
        )
        self.is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
        self.is_lossless_bpe = (
            model.trainer_spec.model_type == model.trainer_spec.BPE
            and self._escapes_space_symbol
            and not model.normalizer_spec.remove_extra_whitespaces
            and not model.normalizer_spec.precompiled_charsmap
        )

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._processor.encode(self._replace_newlines(texts), out_type="numpy")
        if self._escapes_space_symbol:
            for index, text in enumerate(texts):
                if SPACE_SYMBOL in text:
                    encoded[index] = self._encode_around_space_symbols(text)
        return encoded

    def encode_with_offsets(self, texts: list[str]) -> list[Tokens]:
        encoded = self._processor.encode(self._replace_newlines(texts), out_type="offset_mapping")
        result = [
            Tokens.from_sequences(encoding["ids"], encoding["offsets"]) for encoding in encoded
        ]
        for text, (_, offsets) in zip(texts, result, strict=True):
            # SentencePiece assigns a byte-fallback character's span only to its last byte.
            offsets[:, 1] = np.maximum(offsets[:, 1], offsets[:, 0] + 1).clip(max=len(text))
        return result

    def id_to_token(self, id_: int) -> str:
        return self._processor.id_to_piece(id_)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self._processor.decode(np.asarray(ids, np.int32).tolist())

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / MODEL_FILE).write_bytes(self.proto)

    def _encode_around_space_symbols(self, text: str) -> np.ndarray:
        """Encodes a literal SPACE_SYMBOL as bytes; SentencePiece would treat it as a space."""
        symbol = [self._processor.piece_to_id(f"<0x{byte:X}>") for byte in SPACE_SYMBOL.encode()]
        parts = self._processor.encode(text.split(SPACE_SYMBOL))
        return np.array([id_ for part in parts for id_ in symbol + part][len(symbol) :], np.int32)


def _reserve_control_piece(model: ModelProto, name: str) -> int:
    """Makes `name` a control piece, the one kind that is never matched in text."""
    names = [piece.piece for piece in model.pieces]
    if name not in names:
        names.append(name)
        model.pieces.add(piece=name)
    id_ = names.index(name)
    model.pieces[id_].type = _Piece.CONTROL
    return id_


def _get_first_character(piece: ModelProto.SentencePiece) -> str:
    if piece.type == _Piece.BYTE:
        return bytes.fromhex(piece.piece[3:5]).decode(errors="replace")
    return piece.piece[0].replace(SPACE_SYMBOL, " ")
