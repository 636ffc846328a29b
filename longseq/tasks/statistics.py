"""The dataset statistics that a task provides to `longseq inspect`."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class RecordFingerprint(NamedTuple):
    """Identifies a record's content, to detect duplicates and train/eval overlap.

    Attributes:
      document_digest: None if the document is empty.
      annotation: distinguishes records with the same document, e.g. the question or the labels.
    """

    location: str
    document_digest: bytes | None
    annotation: object = None


class DatasetStatistics(NamedTuple):
    """The result of `Task.describe_dataset`.

    Attributes:
      token_counts: the length of each input, without the start and end tokens.
      overflow_strategy: how the task handles an input that exceeds `model.max_length`.
      task_statistics: task-specific entries of the JSON report.
    """

    fingerprints: list[RecordFingerprint]
    token_counts: np.ndarray
    overflow_strategy: str
    task_statistics: dict[str, Any]


def compute_percentiles(lengths: Iterable[int]) -> dict[str, int]:
    quantiles = {"min": 0, "p10": 0.1, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    values = np.quantile(list(lengths) or [0], list(quantiles.values()), method="inverted_cdf")
    return dict(zip(quantiles, map(int, values), strict=True))


def compute_text_digest(chunks: Iterable[str]) -> bytes | None:
    """Returns the SHA-256 of the concatenated `chunks`, or None if they are all whitespace."""
    hasher, is_blank = hashlib.sha256(), True
    for chunk in chunks:
        hasher.update(chunk.encode())
        is_blank &= not chunk.strip()
    return None if is_blank else hasher.digest()
