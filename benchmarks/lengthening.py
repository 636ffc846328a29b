"""MLM loss after context extension without training, against the source's loss on windows.

python -m benchmarks.lengthening --source=distilbert/distilroberta-base --data=PATH
"""

import itertools

import numpy as np
from absl import app, flags, logging

from benchmarks import timing
from longseq.checkpoint.saved_model import SavedModel
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from longseq.inference import Evaluator
from longseq.sharding import MeshConfig
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.mlm import MaskedTokens, mask_words

_SOURCE = flags.DEFINE_string("source", "distilbert/distilroberta-base", "An MLM checkpoint.")
_DATA = flags.DEFINE_string("data", None, "Long documents.", required=True)
_LENGTH = flags.DEFINE_integer("length", 4096, "The extended max_length.")
_DOCUMENTS = flags.DEFINE_integer("documents", 6, "Number of documents, evenly spaced in --data.")
_SCHEMES = flags.DEFINE_list("schemes", "bigbird,combiner,cluster_former", "Schemes to evaluate.")


def compute_mean_losses(model: SavedModel, *groups: list[MaskedTokens]) -> list[float]:
    features, tokenizer = FeatureConverter(model.tokenizer, model.config), model.tokenizer
    mesh = MeshConfig().create_mesh(model.config.num_heads, model.config.max_length)
    evaluate = Evaluator(model.task, model.config, mesh, 1).bind_variables(model.weights)

    def make_example(text: MaskedTokens) -> dict[str, np.ndarray]:
        arrays = features.convert(np.r_[tokenizer.cls_id, text.inputs, tokenizer.sep_id])
        padded_length = max(len(arrays["ids"]) // 3, len(text.targets))
        return arrays | {
            "positions": pad_to_length(text.positions + 1, padded_length),
            "targets": pad_to_length(text.targets, padded_length),
            "is_target": np.arange(padded_length) < len(text.targets),
        }

    scores = [
        [totals for _, totals in evaluate(enumerate(map(make_example, texts)))] for texts in groups
    ]
    return [float(sum(x["loss"] for x in xs) / sum(x["targets"] for x in xs)) for xs in scores]


def main(_: list[str]) -> None:
    source = open_source(_SOURCE.value)
    tokenizer, token_count, window = (
        source.model.tokenizer,
        _LENGTH.value - 2,
        source.model.config.max_length - 2,
    )
    corpus, rng = tokenize_corpus(DataSource(_DATA.value), tokenizer), np.random.default_rng(0)
    eligible_indices = np.flatnonzero(np.diff(corpus.offsets) >= token_count)
    document_indices = eligible_indices[
        np.linspace(0, len(eligible_indices) - 1, _DOCUMENTS.value).astype(int)
    ]
    long_texts = [
        mask_words(corpus.get_document(i)[:token_count], tokenizer, 0.15, token_count, rng)
        for i in document_indices
    ]
    short_texts = [text.get_slice(0, window) for text in long_texts]
    windows = [
        text.get_slice(start, start + window)
        for text in long_texts
        for start in range(0, token_count, window)
    ]

    def format_row(name: str, losses: list[float]) -> dict[str, str]:
        cells = (
            f"{x:.3f} ({x / base - 1:+.1%})" for x, base in zip(losses, source_losses, strict=True)
        )
        logging.info("%s: %s", name, losses)
        return {"model": name, **dict(zip(("long text", "short text"), cells, strict=True))}

    source_losses = compute_mean_losses(convert_model(source, {})[0], windows, short_texts)
    rows = [format_row("the source, on windows", source_losses)]
    for recipe, scheme in itertools.product(("gated", "plain"), _SCHEMES.value):
        overrides = {"attention": {"scheme": scheme}, "max_length": _LENGTH.value}
        model, _report = convert_model(
            source, overrides | ({"source_length": 0} if recipe == "plain" else {})
        )
        rows.append(
            format_row(f"{scheme}, {recipe}", compute_mean_losses(model, long_texts, short_texts))
        )
    targets = sum(len(text.targets) for text in long_texts)
    print(f"{_SOURCE.value}; {len(long_texts)} documents, {targets:,} targets.\n")
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
