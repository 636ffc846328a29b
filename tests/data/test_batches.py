import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from longseq.data.batches import TrainingExamples, create_stream, iterate_batches, mix_streams

FRESH_PROCESS = """
import importlib, pkgutil, sys
import longseq.data

for module in pkgutil.iter_modules(longseq.data.__path__, "longseq.data."):
    importlib.import_module(module.name)
assert not {"jax", "grain", "pyarrow", "tensorflow_datasets", "torch"} & set(sys.modules)
from longseq.data.batches import TrainingExamples, create_stream, iterate_batches
stream = create_stream(TrainingExamples(10, lambda i, *_: {"index": i}), 4, 0)
unclosed = iterate_batches(stream, 4, 0)
print(next(unclosed)["index"].tolist())
"""


def iterate_training_batches(make, size, batch_size, seed, first_step, lengths=None):
    stream = create_stream(TrainingExamples(size, make, lengths), batch_size, seed)
    return iterate_batches(stream, batch_size, first_step)


def make_traced_example(index, epoch, rng):
    return {"example": np.array([index, epoch, rng.integers(2**60)])}


def take_batches(steps, example_count=10, seed=0, first_step=0, make_example=make_traced_example):
    with contextlib.closing(
        iterate_training_batches(make_example, example_count, 4, seed, first_step)
    ) as iterator:
        return np.stack([batch["example"] for batch in itertools.islice(iterator, steps)])


def test_epoch_is_fresh_permutation():
    indices, epochs, draws = take_batches(5).reshape(2, 10, 3).transpose(2, 0, 1)
    assert np.sort(indices).tolist() == [list(range(10))] * 2
    assert indices[0].tolist() != indices[1].tolist()
    assert epochs.tolist() == [[0] * 10, [1] * 10]
    assert len(np.unique(draws)) == 20


def test_resume_is_exact():
    assert np.array_equal(
        take_batches(10), np.concatenate([take_batches(4), take_batches(6, first_step=4)])
    )


def test_first_step_skips_earlier_batches():
    assert take_batches(1, first_step=10**9)[0, :, 1].tolist() == [4 * 10**8] * 4


def test_epoch_order_differs_across_seeds():
    orders = [take_batches(5, seed=seed)[..., 0].reshape(2, 10) for seed in range(3)]
    assert len(np.unique(np.concatenate(orders), axis=0)) == 6


def test_batch_size_may_exceed_example_count():
    assert take_batches(1, example_count=1)[0, :, :2].tolist() == [[0, epoch] for epoch in range(4)]


def test_make_example_error_propagates():
    with pytest.raises(ZeroDivisionError):
        take_batches(1, make_example=lambda *_: 1 / 0)


def test_subprocess_imports_lazily_reproduces_batch_and_exits():
    command = [sys.executable, "-c", FRESH_PROCESS]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=120)
    assert output.strip() == str(take_batches(1)[0, :, 0].tolist())


def test_batch_size_one():
    with contextlib.closing(iterate_training_batches(make_traced_example, 10, 1, 0, 4)) as batches:
        assert np.array_equal(next(batches)["example"], take_batches(2)[1, :1])


def test_length_bucketing_limits_padding_and_resumes_exactly():
    lengths = np.array([1, 5, 3] * 4 + [5])

    def make_variable_length_example(index, epoch, rng):
        return {"example": np.full(lengths[index], index + 1)}

    def read_batches(first, count):
        with contextlib.closing(
            iterate_training_batches(make_variable_length_example, 13, 2, 0, first, lengths)
        ) as stream:
            return [batch["example"].tolist() for batch in itertools.islice(stream, count)]

    epoch = read_batches(0, 7)
    assert {example[0] for batch in epoch for example in batch} == set(range(1, 14))
    assert sum(0 in example for batch in epoch for example in batch) <= 2
    assert read_batches(0, 12)[5:] == read_batches(5, 7)


@pytest.mark.parametrize("weights", [(3, 1), (0.7, 0.29, 0.01), (1, 1, 1, 1, 1), (1e-3, 5)])
@pytest.mark.parametrize("run_length", [1, 8])
def test_mixture_follows_weights_and_reads_each_stream_in_order(weights, run_length):
    streams = [lambda position, index=index: (index, position) for index in range(len(weights))]
    mixed = mix_streams(streams, weights, run_length)
    indices, positions = np.transpose([mixed(x) for x in range(400 * run_length)])
    shares = np.bincount(indices, minlength=len(weights)) / len(indices)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.01)
    assert (indices.reshape(-1, run_length) == indices[::run_length, None]).all()
    for index in set(indices):
        assert positions[indices == index].tolist() == list(range((indices == index).sum()))
