import itertools

import numpy as np
import pytest

from longseq.data.corpus import Corpus, DocumentChunks, JoinedSequences
from longseq.data.packing import PackingPlan, choose_capacity

SEPARATOR = 0


def make_corpus(sizes):
    """Token ids are unique, so an id identifies its position in the corpus."""
    offsets = np.cumsum([0, *sizes])
    return Corpus(np.arange(1, offsets[-1] + 1, dtype=np.uint16), offsets, 0, "")


@pytest.mark.parametrize("seed", range(25))
def test_epoch_is_rotation_of_joined_documents(seed):
    rng = np.random.default_rng(seed)
    corpus = make_corpus(rng.integers(1, 30, rng.integers(1, 9)))
    joined = [id_ for i in range(len(corpus)) for id_ in [*corpus.get_document(i), SEPARATOR]]
    length = int(rng.integers(1, len(joined) + 1))
    packed = JoinedSequences(corpus, length, SEPARATOR)
    assert (len(packed) - 1) * length < len(joined) <= len(packed) * length
    epoch = np.stack([packed.get_sequence(index, 3, seed) for index in range(len(packed))])
    assert (epoch.shape[1], epoch.dtype) == (length, np.int32)
    rotations = [(joined * 3)[start : start + epoch.size] for start in range(len(joined))]
    assert epoch.ravel().tolist() in rotations


def test_offset_depends_only_on_epoch_and_seed():
    packed = JoinedSequences(make_corpus([9000, 9000]), 64, SEPARATOR)
    first_ids = {
        packed.get_sequence(0, epoch, seed)[0]
        for epoch, seed in itertools.product(range(3), repeat=2)
    }
    assert len(first_ids) == 9
    assert np.array_equal(packed.get_sequence(5, 1, 2), packed.get_sequence(5, 1, 2))


def test_short_corpus_is_one_unrotated_sequence():
    packed = JoinedSequences(make_corpus([2, 1]), 64, SEPARATOR)
    assert len(packed) == 1
    assert packed.get_sequence(0, 7, 7).tolist() == [1, 2, SEPARATOR, 3, SEPARATOR]


def test_document_chunks_partition_each_document():
    chunks = DocumentChunks(make_corpus([4, 1, 3]), 3)
    assert [chunks.get_chunk(x).tolist() for x in range(len(chunks))] == [
        [1, 2, 3],
        [4],
        [5],
        [6, 7, 8],
    ]


def test_epoch_moves_the_remainder_and_keeps_every_token():
    chunks, splits = DocumentChunks(make_corpus([10, 3]), 4, [99]), set()
    for epoch in range(20):
        arrays = [chunks.get_chunk(x, [0, epoch]).tolist() for x in range(len(chunks))]
        assert list(map(len, arrays)) == chunks.lengths.tolist() == [4, 4, 3, 4]
        assert [x for array in sorted(arrays) for x in array] == [*range(1, 11), 99, 11, 12, 13, 99]
        splits.add(str(arrays))
    assert len(splits) == 3


@pytest.mark.parametrize("seed", range(10))
def test_plan_holds_each_document_once_in_every_epoch(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, rng.integers(2, 100), rng.integers(1, 300))
    plan = PackingPlan(lengths, capacity := int(lengths.max() + rng.integers(100)))
    for epoch in range(2):
        sequences = [plan.get_documents(index, [seed, epoch]) for index in range(plan.size)]
        assert sorted(x for indices, _ in sequences for x in indices) == list(range(len(lengths)))
        for indices, sizes in sequences:
            assert sizes == lengths[indices].tolist() == sorted(sizes, reverse=True)
            assert sum(sizes) <= capacity and len(sizes) <= plan.max_documents


def test_squad_lengths_pack_with_little_padding():
    lengths = np.random.default_rng(0).lognormal(5.05, 0.35, 10_000).astype(int)
    capacity = choose_capacity([lengths], 4096)
    assert lengths.max() <= capacity < 1024
    assert PackingPlan(lengths, capacity).padding_fraction < 0.03
    assert choose_capacity([np.full(100, 130)], 4096) > 130
