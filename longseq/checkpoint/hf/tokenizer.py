"""Imports tokenizers, preserving the token ids of Transformers' AutoTokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from longseq.checkpoint.hf.files import SENTENCEPIECE_FILE, Checkpoint, require_supported_keys
from longseq.data.tokenizers.base import Tokenizer
from longseq.data.tokenizers.huggingface import (
    CONFIG_FILE,
    JSON_FILE,
    HubTokenizer,
    get_token_content,
)
from longseq.data.tokenizers.vocabulary import load_tokenizer
from longseq.errors import UserError

Options = dict[str, Any]

_SPECIAL_TOKEN_ROLES = "pad", "cls", "sep", "mask"
_EXTRA_TOKEN_KEYS = "additional_special_tokens", "extra_special_tokens"
_HANDLED_KEYS = {
    *("tokenizer_class", "model_input_names", "added_tokens_decoder", *_EXTRA_TOKEN_KEYS),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space"),
    *(f"{role}_token" for role in (*_SPECIAL_TOKEN_ROLES, "unk", "bos", "eos")),
}
# These concern padding, truncation limits, decoding, file names, or tokens in the vocabulary.
_NO_EFFECT_KEYS = {
    *("model_max_length", "max_len", "max_length", "stride", "truncation", "truncation_strategy"),
    *("padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id", "trim_offsets"),
    *("errors", "clean_up_tokenization_spaces", "backend", "legacy", "use_fast", "from_slow"),
    *("name_or_path", "is_local", "local_files_only", "special_tokens_map_file", "vocab_file"),
    *("tokenizer_file", "full_tokenizer_file", "merges_file", "mask_token_sent", "offset"),
    *("chat_template", "use_default_system_prompt", "vocab_size", "spaces_between_special_tokens"),
}
_FIXED_VALUES = {
    "do_basic_tokenize": True,
    "split_special_tokens": False,
    "truncation_side": "right",
}
_QWEN_PRETOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLASS_ALIASES = {
    **dict.fromkeys(["DistilBertTokenizer", "ElectraTokenizer"], "BertTokenizer"),
    **dict.fromkeys(["BartTokenizer", "LEDTokenizer", "LongformerTokenizer"], "RobertaTokenizer"),
    "TokenizersBackend": "PreTrainedTokenizer",
}


def _configure_bert(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    _set_post_processor(tokenizer, processors.BertProcessing, "[CLS]", "[SEP]", 1)


def _configure_gpt2(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(options.get("add_prefix_space", False))


def _configure_qwen(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    split = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PRETOKEN_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(bool(options.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])


def _configure_llama(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    scheme = "always" if options.get("legacy") else "first"
    scheme = "never" if options.get("add_prefix_space") is False else scheme
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _configure_roberta(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    _configure_gpt2(tokenizer, options)
    _set_post_processor(tokenizer, processors.RobertaProcessing, "<s>", "</s>", 2)


def _configure_xlm_roberta(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    steps = [pre_tokenizers.WhitespaceSplit(), _create_metaspace(options)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    _set_post_processor(tokenizer, processors.RobertaProcessing, "<s>", "</s>", 2)


def _configure_bigbird(tokenizer: tokenizers.Tokenizer, options: Options) -> None:
    tokenizer.pre_tokenizer = _create_metaspace(options)
    _set_post_processor(tokenizer, processors.BertProcessing, "[CLS]", "[SEP]", 1)


def _create_metaspace(options: Options) -> pre_tokenizers.Metaspace:
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    return pre_tokenizers.Metaspace(prepend_scheme=scheme)


def _set_post_processor(
    tokenizer: tokenizers.Tokenizer, processor: type, cls: str, sep: str, separator_count: int
) -> None:
    if tokenizer.encode("", "").tokens != [cls, *[sep] * (separator_count + 1)]:
        ids = {token: tokenizer.token_to_id(token) for token in (sep, cls)}
        if None in ids.values():
            raise UserError(f"the vocabulary must contain cls_token={cls!r} and sep_token={sep!r}")
        tokenizer.post_processor = processor(*ids.items())


class _TokenizerClass(NamedTuple):
    """The behaviour of one tokenizer class of Transformers.

    Attributes:
      model_class: the required model type in tokenizer.json.
      configure: rebuilds the pipeline as Transformers does, overriding tokenizer.json.
      has_token_type_ids: whether the default `model_input_names` include token_type_ids.
      preserves_sentencepiece_ids: whether its ids equal those of the SentencePiece model.
    """

    model_class: type
    configure: Callable[[tokenizers.Tokenizer, Options], None] | None = None
    has_token_type_ids: bool = False
    preserves_sentencepiece_ids: bool = False


_CLASSES = {
    "BertTokenizer": _TokenizerClass(models.WordPiece, _configure_bert, has_token_type_ids=True),
    "RobertaTokenizer": _TokenizerClass(models.BPE, _configure_roberta),
    "XLMRobertaTokenizer": _TokenizerClass(models.Unigram, _configure_xlm_roberta),
    "BigBirdTokenizer": _TokenizerClass(
        models.Unigram, _configure_bigbird, preserves_sentencepiece_ids=True
    ),
    "GPT2Tokenizer": _TokenizerClass(models.BPE, _configure_gpt2),
    "Qwen2Tokenizer": _TokenizerClass(models.BPE, _configure_qwen),
    "LlamaTokenizer": _TokenizerClass(models.BPE, _configure_llama),
    "PegasusTokenizer": _TokenizerClass(models.Unigram),
    "PreTrainedTokenizer": _TokenizerClass(models.Model),
}


def import_tokenizer(
    checkpoint: Checkpoint, hf_config: Options, default_class: str, causal: bool = False
) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether the second text of a pair gets token type 1.

    A `causal` model's tokenizer may add a start token to a text, and nothing else.
    """
    options = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json(CONFIG_FILE)
    configured_class = options.get("tokenizer_class") or hf_config.get("tokenizer_class")
    class_name = (configured_class or default_class).removesuffix("Fast")
    class_name = _CLASS_ALIASES.get(class_name, class_name)
    if class_name not in _CLASSES:
        raise UserError(
            f"tokenizer_class={configured_class!r} must be one of {', '.join(_CLASSES)}"
        )
    # A class with `configure` ignores these two keys when it adds special tokens.
    ignores_template_keys = _CLASSES[class_name].configure or causal
    template_keys = {"add_bos_token", "add_eos_token"} if ignores_template_keys else set()
    accepted_keys = _HANDLED_KEYS | _NO_EFFECT_KEYS | template_keys
    require_supported_keys(CONFIG_FILE, options, accepted_keys, _FIXED_VALUES)
    added_tokens = _read_added_tokens(checkpoint, options)
    tokenizer: Any
    if causal and not checkpoint.find_file(JSON_FILE):
        raise UserError(f"the checkpoint has no {JSON_FILE}, which `save_pretrained` writes")
    if not checkpoint.find_file(JSON_FILE) and (file := checkpoint.find_file(SENTENCEPIECE_FILE)):
        tokenizer = _load_sentencepiece(file, class_name, options, added_tokens)
    else:
        tokenizer = _build_tokenizer(
            checkpoint, class_name, bool(configured_class), options, added_tokens
        )
        _validate_template(tokenizer, causal, bool(configured_class))
    for role in _SPECIAL_TOKEN_ROLES if tokenizer.add_bos_token and not causal else ():
        if (token_id := getattr(tokenizer, f"{role}_id")) is None:
            raise UserError(f"the tokenizer has no {role} token, which an encoder's must have")
        expected = tokenizer.id_to_token(token_id)
        if (token := options.get(f"{role}_token")) and get_token_content(token) != expected:
            raise UserError(f"{role}_token={get_token_content(token)!r} must be {expected!r}")
    default_inputs = ["token_type_ids"] if _CLASSES[class_name].has_token_type_ids else []
    has_token_type_ids = "token_type_ids" in options.get("model_input_names", default_inputs)
    return tokenizer, has_token_type_ids and getattr(tokenizer, "pair_type_id", 1) == 1


def _read_added_tokens(
    checkpoint: Checkpoint, options: Options
) -> list[tuple[int | None, Options]]:
    """Returns (stored id or None, AddedToken arguments) pairs, sorted by id."""
    tokens_by_id = {
        int(id_): token for id_, token in (options.get("added_tokens_decoder") or {}).items()
    }
    role_tokens = (
        options.get(f"{role}_token") for role in (*_SPECIAL_TOKEN_ROLES, "unk", "bos", "eos")
    )
    extra_groups = (options.get(key) or [] for key in _EXTRA_TOKEN_KEYS)
    extra_tokens = (
        token for x in extra_groups for token in (x.values() if isinstance(x, dict) else x)
    )
    special_tokens = {
        get_token_content(token): {
            "content": get_token_content(token),
            "special": True,
            "normalized": False,
        }
        for token in (*filter(None, role_tokens), *extra_tokens)
    }
    if not tokens_by_id:
        ids = checkpoint.read_json("added_tokens.json")
        tokens_by_id = {
            id_: special_tokens.get(content, {"content": content}) for content, id_ in ids.items()
        }
    return [*sorted(tokens_by_id.items()), *((None, token) for token in special_tokens.values())]


def _load_sentencepiece(
    file: Path, class_name: str, options: Options, added_tokens: list[tuple[int | None, Options]]
) -> Tokenizer:
    requirement = f"requires a {JSON_FILE}, which Transformers' `save_pretrained` writes"
    if not _CLASSES[class_name].preserves_sentencepiece_ids:
        raise UserError(f"tokenizer_class={class_name!r} {requirement}")
    if options.get("add_prefix_space") is False:
        raise UserError(f"add_prefix_space=False {requirement}")
    tokenizer: Any = load_tokenizer(file)
    pieces = set(map(tokenizer.id_to_token, range(tokenizer.size)))
    for id_, token in added_tokens:
        if id_ is not None and token["content"] not in pieces:
            raise UserError(f"the added token {token['content']!r} {requirement}")
    return tokenizer


def _build_tokenizer(
    checkpoint: Checkpoint,
    class_name: str,
    is_class_configured: bool,
    options: Options,
    added_tokens: list[tuple[int | None, Options]],
) -> HubTokenizer:
    serialized = _read_tokenizer_json(checkpoint, options)
    tokenizer = tokenizers.Tokenizer.from_buffer(serialized)
    tokenizer.no_padding()
    original = tokenizer.to_str()
    for id_, token in added_tokens:
        content = token["content"]
        if id_ is not None or all(
            x.content != content for x in tokenizer.get_added_tokens_decoder().values()
        ):
            tokenizer.add_tokens(
                [tokenizers.AddedToken(**{k: x for k, x in token.items() if k != "__type"})]
            )
        if id_ not in (None, tokenizer.token_to_id(content)):
            raise UserError(
                f"the added token {content!r} has the stored id {id_}, "
                f"but is assigned id {tokenizer.token_to_id(content)}"
            )
    model_class, configure, *_ = _CLASSES[class_name]
    if isinstance(tokenizer.model, model_class) and (
        is_class_configured or tokenizer.pre_tokenizer
    ):
        if configure:
            configure(tokenizer, options)
    elif is_class_configured:
        model_type = type(tokenizer.model).__name__
        raise UserError(
            f"tokenizer_class={class_name!r} does not match the {model_type} model in {JSON_FILE}"
        )
    # An unchanged file keeps its fingerprint.
    return HubTokenizer(
        serialized if tokenizer.to_str() == original else tokenizer.to_str().encode(),
        get_token_content(options.get("eos_token") or ""),
    )


def _validate_template(tokenizer: HubTokenizer, causal: bool, is_class_configured: bool) -> None:
    expected = [tokenizer.cls_id] * tokenizer.add_bos_token, [tokenizer.sep_id]
    if causal:
        expected = [tokenizer.cls_id] * bool(tokenizer.template_ids[0]), []
    if (causal or is_class_configured) and tokenizer.template_ids != expected:
        actual_tokens, expected_tokens = (
            list(map(tokenizer.id_to_token, leading + trailing))
            for leading, trailing in (tokenizer.template_ids, expected)
        )
        raise UserError(
            f"the post_processor in {JSON_FILE} adds {actual_tokens} to a text, "
            f"but longseq adds {expected_tokens}"
        )


def _read_tokenizer_json(checkpoint: Checkpoint, options: Options) -> bytes:
    """Returns the content of tokenizer.json, or builds it from legacy vocabulary files."""
    try:
        if file := checkpoint.find_file(JSON_FILE):
            tokenizers.Tokenizer.from_file(str(file))
            return file.read_bytes()
        if (vocab_file := checkpoint.find_file("vocab.json")) and (
            merges := checkpoint.find_file("merges.txt")
        ):
            add_prefix_space = options.get("add_prefix_space", False)
            backend = tokenizers.ByteLevelBPETokenizer(
                str(vocab_file), str(merges), add_prefix_space
            )
            sep, cls = ((token, backend.token_to_id(token)) for token in ("</s>", "<s>"))
            backend.post_processor = processors.RobertaProcessing(sep, cls, True, add_prefix_space)
            backend.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
            return backend.to_str().encode()
        if vocab_file := checkpoint.find_file("vocab.txt"):
            unk_token = get_token_content(options.get("unk_token") or "[UNK]")
            return tokenizers.BertWordPieceTokenizer(str(vocab_file), unk_token).to_str().encode()
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UserError(f"cannot read the vocabulary: {error}") from None
    raise UserError(f"the checkpoint has no tokenizer. Add a {JSON_FILE} to it")
