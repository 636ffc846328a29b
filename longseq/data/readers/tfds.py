"""Examples of a prepared TFDS data set, read without TensorFlow or the network."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from longseq import storage
from longseq.data.record import Record
from longseq.errors import UserError

PREFIX = "tfds:"

# A version and a sliced split hold colons too: tfds:books/en:1.0.0:train[:10%].
_PATH = re.compile(PREFIX + r"(?P<name>[^:]+(?::\d+\.[\d*]+\.[\d*]+)?)(?::(?P<split>.+))?")
_BATCH_EXAMPLES = 64


def get_data_directory(path: str) -> str:
    return str(_open_builder(path)[0].data_dir)


def read_tfds(path: str, indices: range | None = None) -> Iterator[Record]:
    """Decodes the examples at `indices`, or all of them."""
    with _open_split(path) as (source, _):
        indices = range(len(source)) if indices is None else indices
        for start in range(0, len(indices), _BATCH_EXAMPLES):
            batch = list(indices[start : start + _BATCH_EXAMPLES])
            for index, example in zip(batch, source.__getitems__(batch), strict=True):
                yield Record(_to_json_value(example), f"{path}:example {index + 1}")


def measure_split(path: str) -> tuple[int, float]:
    """Returns the number of examples, and their mean size in bytes. It decodes nothing."""
    with _open_split(path) as (source, info):
        return len(source), max(int(info.dataset_size) / max(info.splits.total_num_examples, 1), 1)


@contextlib.contextmanager
def _open_split(path: str) -> Iterator[tuple[Any, Any]]:
    """Yields the split's data source and the data set's DatasetInfo."""
    builder, split = _open_builder(path)
    try:
        yield builder.as_data_source(split=split), builder.info
    except (AssertionError, KeyError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: cannot read the split {split!r}: {cause}") from None


def _open_builder(path: str) -> tuple[Any, str]:
    # `tfds.data_source` would download and prepare what is missing; this only looks on disk.
    from tensorflow_datasets.core import read_only_builder, registered

    match = _PATH.fullmatch(path)
    if not match:
        raise UserError(f"{path}: expected tfds:NAME or tfds:NAME:SPLIT")
    name = match["name"]
    root = storage.resolve_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    advice = (
        f"Prepare it with tfds.builder({name!r}, data_dir=DIR, file_format='array_record')"
        ".download_and_prepare() and set TFDS_DATA_DIR=DIR"
    )
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=str(root))
    except registered.DatasetNotFoundError:
        raise UserError(f"{path}: is not prepared in {root}. {advice}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be opened: {' '.join(str(error).split())}") from None
    if "array_record" not in {format_.value for format_ in builder.info.available_file_formats()}:
        raise UserError(
            f"{path}: {builder.data_dir} is not in the array_record format. Convert it, with "
            f"TensorFlow installed: tfds convert_format --dataset_version_dir={builder.data_dir} "
            "--out_file_format=array_record"
        )
    return builder, match["split"] or "train"


def _to_json_value(value: Any) -> Any:
    """Converts arrays and bytes to JSON types. `Record.get_raw_text` reports invalid UTF-8."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    return value
