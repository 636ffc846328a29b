"""Writes a tokenizer as the tokenizer.json and tokenizer_config.json that Transformers loads."""

import json
from pathlib import Path
from typing import Any, cast

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import decoders, models, normalizers, processors

from longseq.checkpoint.saved_model import SavedModel
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.huggingface import CONFIG_FILE, JSON_FILE, HubTokenizer
from longseq.data.tokenizers.sentencepiece import (
    SPACE_SYMBOL,
    SPECIAL_TOKENS,
    SentencePieceTokenizer,
)
from longseq.tasks import CausalLM


def get_tokenizer_export_errors(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, HubTokenizer) or (
        isinstance(tokenizer, SentencePieceTokenizer)
        and (tokenizer.is_lossless_bpe or tokenizer.is_unigram)
    ):
        return []
    return [
        f"this {type(tokenizer).__name__} has no Transformers equivalent. "
        "Only tokenizer.json, lossless BPE and unigram tokenizers do"
    ]


def export_tokenizer(model: SavedModel, output_directory: Path) -> None:
    """The model's tokenizer must have no export errors."""
    tokenizer = cast(HubTokenizer | SentencePieceTokenizer, model.tokenizer)
    file = output_directory / JSON_FILE
    if isinstance(tokenizer, HubTokenizer):
        tokenizer.save(output_directory)
    else:
        convert = _convert_bpe if tokenizer.is_lossless_bpe else _convert_unigram
        file.write_bytes(convert(tokenizer).to_str().encode())
    role_ids = {"pad": tokenizer.pad_id, "cls": tokenizer.cls_id, "sep": tokenizer.sep_id}
    if isinstance(model.task, CausalLM):
        role_ids = {"pad": tokenizer.pad_id, "bos": tokenizer.cls_id, "eos": tokenizer.sep_id}
        _set_start_ids(file, [tokenizer.cls_id] * model.task.add_start_token)
    elif tokenizer.mask_id is not None:
        role_ids["mask"] = tokenizer.mask_id
    options = {f"{role}_token": tokenizer.id_to_token(id_) for role, id_ in role_ids.items()} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.config.max_length,
        "model_input_names": ["input_ids", "attention_mask"]
        + ["token_type_ids"] * (model.config.segments > 1),
    }
    (output_directory / CONFIG_FILE).write_text(json.dumps(options, indent=2) + "\n")


def _set_start_ids(file: Path, start_ids: list[int]) -> None:
    """Makes the tokenizer in `file` add only `start_ids` to a text."""
    backend = tokenizers.Tokenizer.from_file(str(file))
    if backend.encode("").ids != start_ids:
        tokens = [(backend.id_to_token(id_), id_) for id_ in start_ids]
        template = [*(token for token, _ in tokens), "$A"]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)
        file.write_bytes(backend.to_str().encode())


def _convert_bpe(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    """SentencePiece merges the adjacent pair with the lowest piece id, so ids rank the merges."""
    ids = {tokenizer.id_to_token(id_): id_ for id_ in range(tokenizer.size)}
    non_special_pieces = [tokenizer.id_to_token(id_) for id_ in tokenizer.non_special_ids.tolist()]
    splits = (
        (piece[:split_index], piece[split_index:])
        for piece in non_special_pieces
        for split_index in range(1, len(piece))
    )
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(" ", SPACE_SYMBOL)]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_SYMBOL, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return _add_special_tokens(backend, tokenizer)


def _convert_unigram(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    proto = ModelProto.FromString(tokenizer.proto)
    spec, pieces = proto.normalizer_spec, [(piece.piece, piece.score) for piece in proto.pieces]
    model = models.Unigram(pieces, tokenizer.unknown_id, proto.trainer_spec.byte_fallback)
    steps: list[Any] = [normalizers.NFC()]
    if tokenizer.lacks_newline:
        steps.append(normalizers.Replace("\n", " "))
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE_SYMBOL))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_SYMBOL)])
    decoder_steps = [decoders.Replace(SPACE_SYMBOL, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(
        [*decoder_steps, decoders.Strip(" ", int(spec.add_dummy_prefix))]
    )
    return _add_special_tokens(backend, tokenizer)


def _add_special_tokens(
    backend: tokenizers.Tokenizer, tokenizer: SentencePieceTokenizer
) -> tokenizers.Tokenizer:
    cls, sep, mask = SPECIAL_TOKENS
    backend.post_processor = processors.BertProcessing(
        (sep, tokenizer.sep_id), (cls, tokenizer.cls_id)
    )
    backend.add_special_tokens(
        [tokenizer.id_to_token(id_) for id_ in tokenizer.special_ids.tolist()]
    )
    backend.add_special_tokens([tokenizers.AddedToken(mask, lstrip=True, special=True)])
    return backend
