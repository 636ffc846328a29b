"""nDCG and recall of a ranking by dot product, with binary relevance."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from longseq.metrics.statistics import compute_interval

_NDCG_DEPTH = 10
_RECALL_DEPTHS = 1, 10


def compute_query_scores(
    queries: np.ndarray, documents: np.ndarray, relevant_indices: Sequence[Collection[int]]
) -> dict[str, list[float]]:
    """Returns each metric per query. In a tie, irrelevant documents rank first."""
    discounts = 1 / np.log2(np.arange(_NDCG_DEPTH) + 2)
    ndcg_name = f"ndcg_at_{_NDCG_DEPTH}"
    scores: dict[str, list[float]] = {ndcg_name: []} | {
        f"recall_at_{x}": [] for x in _RECALL_DEPTHS
    }
    for query, indices in zip(queries, map(list, relevant_indices), strict=True):
        similarities = documents @ query
        relevant = np.sort(similarities[indices])[::-1]
        irrelevant = np.delete(similarities, indices)
        ranks = np.arange(len(relevant)) + (irrelevant >= relevant[:, None]).sum(1)
        gain = discounts[ranks[ranks < _NDCG_DEPTH]].sum()
        scores[ndcg_name].append(float(gain / discounts[: len(ranks)].sum()))
        for depth in _RECALL_DEPTHS:
            scores[f"recall_at_{depth}"].append(float((ranks < depth).mean()))
    return scores


def score_retrieval(
    queries: np.ndarray, documents: np.ndarray, relevant_indices: Sequence[Collection[int]]
) -> dict[str, Any]:
    """Returns each metric's mean, from 0 to 1, and its 95% interval."""
    metrics: dict[str, Any] = {}
    for name, values in compute_query_scores(queries, documents, relevant_indices).items():
        metrics |= {name: float(np.mean(values)), f"{name}_interval": compute_interval(values)}
    return metrics | {"queries": len(queries), "documents": len(documents)}
