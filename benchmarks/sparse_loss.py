"""The loss of a RoPE model after `convert --attention=bigbird`, without training.

python -m benchmarks.sparse_loss --source=answerdotai/ModernBERT-base --data=PATH --length=8192

The baseline is the dense source. Beyond the source's length, it is the same sparse model on
separate chunks of that length. Both predict the same tokens.
"""

from typing import Any

import numpy as np
from absl import app, flags

from benchmarks import timing
from longseq.checkpoint.saved_model import SavedModel, Source
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.cli.runtime import tune_malloc
from longseq.data.corpus import tokenize_corpus
from longseq.data.records import DataSource
from longseq.inference import Evaluator
from longseq.metrics.statistics import compute_ratio_interval
from longseq.models.layers import gather_tokens
from longseq.sharding import MeshConfig
from longseq.tasks.features import FeatureConverter, pad_to_length
from longseq.tasks.mlm import MaskedTokens, mask_words
from longseq.tasks.task import Batch, Example

_SOURCE = flags.DEFINE_string("source", None, "A masked or causal language model.", required=True)
_DATA = flags.DEFINE_string("data", None, "Long documents.", required=True)
_LENGTH = flags.DEFINE_integer("length", 8192, "The sequence length.")
_DOCUMENTS = flags.DEFINE_integer("documents", 3, "Number of documents, evenly spaced in --data.")
_BLOCK_SIZES = flags.DEFINE_list("block_sizes", ["0"], "One row each; 0 is the default size.")
# Nearby tokens' losses are correlated, so the bootstrap resamples spans of this length.
_SPAN_LENGTH = 512


def select_targets(model: SavedModel, ids: np.ndarray, rng: np.random.Generator) -> MaskedTokens:
    if model.task.causal:
        return MaskedTokens(ids, np.arange(len(ids)), ids)
    return mask_words(ids, model.tokenizer, 0.15, len(ids), rng)


def compute_token_losses(network: Any, batch: Batch) -> Batch:
    states = gather_tokens(network.encoder(batch).hidden_states, batch["positions"])
    return {"losses": network.compute_cross_entropy(states, batch["targets"])[0]}


def measure_losses(model: SavedModel, texts: list[MaskedTokens], chunk_length: int) -> np.ndarray:
    """Returns the loss of every target, when each text is encoded in separate chunks."""
    converter, causal = FeatureConverter(model.tokenizer, model.config), model.task.causal
    mesh = MeshConfig().create_mesh(model.config.num_heads, model.config.max_length)
    infer = Evaluator(model.task, model.config, mesh, 1).bind_variables(model.weights)
    chunks = [
        text.get_slice(start, start + chunk_length)
        for text in texts
        for start in range(0, len(text.inputs), chunk_length)
    ]
    target_count = max(len(chunk.targets) for chunk in chunks)

    def make_example(chunk: MaskedTokens) -> Example:
        ids = np.r_[model.tokenizer.cls_id, chunk.inputs, model.tokenizer.sep_id]
        return converter.convert(ids[: -2 if causal else None]) | {
            "positions": pad_to_length(chunk.positions + (not causal), target_count),
            "targets": pad_to_length(chunk.targets, target_count),
        }

    outputs = dict(infer(enumerate(map(make_example, chunks)), compute_token_losses))
    return np.concatenate([outputs[n]["losses"][: len(x.targets)] for n, x in enumerate(chunks)])


def convert_to_bigbird(source: Source, block_size: str) -> SavedModel:
    attention = {"scheme": "bigbird", "block_size": int(block_size) or None}
    max_length = max(_LENGTH.value, source.model.config.max_length)
    return convert_model(source, {"attention": attention, "max_length": max_length})[0]


def main(_: list[str]) -> None:
    tune_malloc()
    source, length = open_source(_SOURCE.value), _LENGTH.value
    dense, source_length, causal = (
        source.model,
        source.model.config.max_length,
        source.model.task.causal,
    )
    chunk_length = min(length, source_length) - (0 if causal else 2)
    token_count = chunk_length * max(length // source_length, 1)
    corpus = tokenize_corpus(DataSource(_DATA.value), dense.tokenizer)
    indices = np.flatnonzero(np.diff(corpus.offsets) >= token_count)
    indices = np.unique(indices[np.linspace(0, len(indices) - 1, _DOCUMENTS.value).astype(int)])
    rng = np.random.default_rng(0)
    documents = (corpus.get_document(index)[:token_count] for index in indices.tolist())
    texts = [select_targets(dense, ids, rng) for ids in documents]
    spans = [(n, x // _SPAN_LENGTH) for n, text in enumerate(texts) for x in text.positions]
    models = [convert_to_bigbird(source, block_size) for block_size in _BLOCK_SIZES.value]
    baseline = measure_losses(models[0] if length > source_length else dense, texts, chunk_length)
    rows = []
    for model in models:
        losses, scheme = measure_losses(model, texts, token_count), model.config.attention
        low, high = compute_ratio_interval(losses - baseline, baseline, spans)
        rows.append(
            {
                "block size": str(vars(scheme)["block_size"]),
                "keys per query": f"{scheme.keys_per_query(length, causal):.0f}",
                "loss": f"{losses.mean():.3f}",
                "change": f"{losses.mean() / baseline.mean() - 1:+.1%} ({low:+.1%} to {high:+.1%})",
            }
        )
    print(
        f"{len(texts)} documents, {len(baseline):,} targets; baseline loss {baseline.mean():.3f}.\n"
    )
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
