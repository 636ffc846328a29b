"""The dataset report of `longseq inspect`: lengths, duplicates, overlap and decoded examples."""

from typing import Any

import numpy as np

from longseq.data.records import DataSource
from longseq.errors import UserError
from longseq.tasks.features import FeatureConverter
from longseq.tasks.statistics import DatasetStatistics, RecordFingerprint, compute_percentiles
from longseq.tasks.task import Dataset, Task

_MAX_DECODED_TOKENS = 80
_MAX_LISTED_LOCATIONS = 5


def create_data_report(
    task: Task, converter: FeatureConverter, sources: list[DataSource], example_count: int
) -> dict[str, Any]:
    """`sources` holds the training data, optionally followed by the evaluation data."""
    datasets, statistics = [], []
    for source in sources:
        datasets.append(task.read_dataset(source, converter.tokenizer))
        statistics.append(task.describe_dataset(datasets[-1], source))

    capacity = converter.model.max_length - task.count_special_tokens(converter)
    report: dict[str, Any] = {"task": task.name, "max_length": converter.model.max_length}
    report |= _format_statistics(statistics[0], capacity)
    if len(sources) > 1:
        report["eval"] = _format_statistics(statistics[1], capacity)
        report["overlap"] = _find_overlap(statistics[0].fingerprints, statistics[1].fingerprints)
    try:
        task = task.infer_defaults(datasets[:1], None, converter.model)
        for dataset in datasets:
            task.validate_labels(dataset)
    except UserError as error:
        return report | {"problem": str(error)}
    return report | {"examples": _decode_examples(task, datasets[0], converter, example_count)}


def _decode_examples(
    task: Task, data: Dataset, converter: FeatureConverter, example_count: int
) -> list[dict[str, Any]]:
    """Decodes up to `example_count` evenly spaced training examples."""
    examples, rng = task.make_training_examples(data, converter, 0), np.random.default_rng(0)
    indices = np.linspace(0, examples.size - 1, min(example_count, examples.size), dtype=int)
    tokenizer, decoded = converter.tokenizer, []
    for index in indices.tolist():
        example = examples.make(index, 0, rng)
        ids = example["ids"][example["mask"]]
        text = tokenizer.decode_with_special_tokens(ids[:_MAX_DECODED_TOKENS])
        targets = task.decode_targets(example, tokenizer, _MAX_DECODED_TOKENS)
        decoded.append({"tokens": len(ids), "input": text, **targets})
    return decoded


def _summarize_locations(records: list[RecordFingerprint]) -> dict[str, Any]:
    locations = [record.location for record in records[:_MAX_LISTED_LOCATIONS]]
    return {"count": len(records), "first": locations}


def _get_content_key(record: RecordFingerprint) -> tuple[bytes | None, object]:
    return record.document_digest, record.annotation


def _format_statistics(statistics: DatasetStatistics, capacity: int) -> dict[str, Any]:
    records, token_counts = statistics.fingerprints, statistics.token_counts
    first_occurrences: dict[object, RecordFingerprint] = {}
    duplicates = [
        record
        for record in records
        if record.document_digest
        and first_occurrences.setdefault(_get_content_key(record), record) is not record
    ]
    overflow = (token_counts - capacity).clip(0)
    return {
        "records": len(records),
        "tokens": {"total": int(token_counts.sum())} | compute_percentiles(token_counts),
        "too_long": {
            "count": int((overflow > 0).sum()),
            "share_of_records": float((overflow > 0).sum() / len(records)),
            "share_of_tokens": float(overflow.sum() / token_counts.sum()),
            "they_are": statistics.overflow_strategy,
        },
        "empty": _summarize_locations([x for x in records if not x.document_digest]),
        "duplicates": _summarize_locations(duplicates),
        **statistics.task_statistics,
    }


def _find_overlap(
    train_records: list[RecordFingerprint], eval_records: list[RecordFingerprint]
) -> dict[str, Any]:
    """Finds the evaluation records whose document, or entire content, is in the training data."""
    train_digests = {record.document_digest for record in train_records} - {None}
    train_keys = set(map(_get_content_key, train_records))
    same_document = [x for x in eval_records if x.document_digest in train_digests]
    same_record = [x for x in same_document if _get_content_key(x) in train_keys]
    return {
        "same_document": _summarize_locations(same_document),
        "same_record": _summarize_locations(same_record),
    }
