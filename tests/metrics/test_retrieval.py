import math

import numpy as np
import pytest

from longseq.metrics.retrieval import compute_query_scores, score_retrieval


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    queries, documents = rng.normal(size=(6, 4)), rng.normal(size=(25, 4))
    relevant = [set(rng.permutation(25)[:count].tolist()) for count in (1, 1, 2, 5, 12, 25)]
    scores = compute_query_scores(queries, documents, relevant)
    for index, query in enumerate(queries):
        ranking = sorted(range(25), key=lambda x: -documents[x] @ query)
        hits = [x in relevant[index] for x in ranking]
        gain, ideal_gain = (
            sum(hit / math.log2(rank + 1) for rank, hit in enumerate(x[:10], 1))
            for x in (hits, sorted(hits, reverse=True))
        )
        assert scores["ndcg_at_10"][index] == pytest.approx(gain / ideal_gain)
        for depth in 1, 10:
            assert scores[f"recall_at_{depth}"][index] == pytest.approx(
                sum(hits[:depth]) / sum(hits)
            )


def test_constant_embeddings_score_zero():
    scores = score_retrieval(np.ones((2, 3)), np.ones((20, 3)), [{0}, {1}])
    assert scores["ndcg_at_10"] == scores["recall_at_10"] == 0
