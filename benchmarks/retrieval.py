"""Retrieves each long document by a passage from its second half, without training.

python -m benchmarks.retrieval --source=sentence-transformers/all-MiniLM-L6-v2 --data=PATH

The baselines run in Transformers, with mean pooling: on the first window, and on every window.
"""

import time

import numpy as np
import torch
import transformers
from absl import app, flags

from benchmarks import timing
from longseq.api import Model
from longseq.checkpoint.source import open_source
from longseq.checkpoint.warm_start import convert_model
from longseq.cli.runtime import tune_malloc
from longseq.data.records import DataSource
from longseq.data.summarization import read_articles
from longseq.metrics.retrieval import compute_query_scores

_SOURCE = flags.DEFINE_string("source", None, "A Sentence Transformers model.", required=True)
_DATA = flags.DEFINE_string("data", None, "Long documents.", required=True)
_DOCUMENTS = flags.DEFINE_integer("documents", 100, "The size of the corpus.")
_MIN_DOCUMENT_WORDS, _QUERY_WORDS, _QUERIES_PER_DOCUMENT, _BATCH_SIZE = 1000, 100, 3, 8


def sample_queries(documents: list[str]) -> list[str]:
    rng, queries = np.random.default_rng(0), []
    for words in map(str.split, documents):
        starts = rng.integers(len(words) // 2, len(words) - _QUERY_WORDS, _QUERIES_PER_DOCUMENT)
        queries += [" ".join(words[start : start + _QUERY_WORDS]) for start in starts]
    return queries


@torch.inference_mode()
def embed_windows(texts: list[str], window_length: int) -> list[np.ndarray]:
    """Returns each text's [windows, width] unit vectors."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_SOURCE.value)
    model = transformers.AutoModel.from_pretrained(_SOURCE.value).eval()
    windows = tokenizer(
        texts, truncation=True, max_length=window_length, return_overflowing_tokens=True
    )
    ids, vectors = (
        windows["input_ids"],
        torch.empty(len(windows["input_ids"]), model.config.hidden_size),
    )
    order = np.argsort(list(map(len, ids)), kind="stable")
    for indices in np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE)):
        batch = tokenizer.pad({"input_ids": [ids[i] for i in indices]}, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors[indices] = torch.nn.functional.normalize(states.sum(1))
    text_indices = np.array(windows["overflow_to_sample_mapping"])
    return [vectors.numpy()[text_indices == index] for index in range(len(texts))]


def average_windows(windows: list[np.ndarray]) -> np.ndarray:
    means = np.array([x.mean(0) for x in windows])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def main(_: list[str]) -> None:
    tune_malloc()
    texts = dict.fromkeys(x.text for x in read_articles(DataSource(_DATA.value)).examples)
    documents = [x for x in texts if len(x.split()) >= _MIN_DOCUMENT_WORDS][: _DOCUMENTS.value]
    queries, source = sample_queries(documents), open_source(_SOURCE.value)
    started = time.perf_counter()
    windows = embed_windows(
        queries + documents, source.model.task.get_trained_length(source.model.config)
    )
    peer_seconds = time.perf_counter() - started
    vectors = {
        "Transformers, mean of windows": average_windows(windows),
        "Transformers, truncated": np.array([x[0] for x in windows]),
    }
    seconds = {"Transformers, mean of windows": peer_seconds}
    for name, overrides in (
        ("longseq", {}),
        ("longseq, BigBird", {"attention": {"scheme": "bigbird"}}),
    ):
        model, started = Model(convert_model(source, overrides)[0]), time.perf_counter()
        vectors[name] = np.concatenate([model.embed(queries), model.embed(documents)])
        seconds[name] = time.perf_counter() - started
    document_indices = np.arange(len(queries)) // _QUERIES_PER_DOCUMENT
    scores = {
        name: compute_query_scores(
            x[: len(queries)], x[len(queries) :], document_indices[:, None].tolist()
        )
        for name, x in vectors.items()
    }
    rows = []
    for name, metrics in scores.items():
        row = {"model": name} | {key: f"{100 * np.mean(x):.1f}" for key, x in metrics.items()}
        for baseline in list(scores)[:2]:
            gains = 100 * np.subtract(metrics["recall_at_1"], scores[baseline]["recall_at_1"])
            row[f"over {baseline}"] = timing.format_gain(gains, document_indices)
        rows.append(row | {"seconds": f"{seconds[name]:.0f}" if name in seconds else ""})
    print(f"{len(documents)} documents, {len(queries)} queries.\n")
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
