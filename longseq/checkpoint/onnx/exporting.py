"""Writes model.onnx, the tokenizer and the task's settings, after a check in onnxruntime."""

import dataclasses
import functools
import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from longseq import settings
from longseq.checkpoint.hf.tokenizer_export import export_tokenizer, get_tokenizer_export_errors
from longseq.checkpoint.onnx import network
from longseq.checkpoint.onnx.graph import INPUT_NAMES
from longseq.checkpoint.onnx.support import HEADS
from longseq.checkpoint.saved_model import SavedModel
from longseq.errors import UserError
from longseq.models.schemes import create_adapter
from longseq.tasks import QuestionAnswering
from longseq.tasks.features import FeatureConverter

MODEL_FILE = "model.onnx"
METADATA_FILE = "metadata.json"
# A protobuf message is limited to 2 GiB, so more weights than this go to a second file.
MAX_EMBEDDED_BYTES = 1_900_000_000
# The largest absolute error of an output, relative to its largest magnitude or 1.
TOLERANCE = 1e-3
# Rounding can assign a token to another cluster, so a model with clusters gets several samples.
_CLUSTERED_ATTEMPTS = 3

_log = logging.getLogger(__name__)


def export_onnx(model: SavedModel, output_directory: Path) -> dict[str, Any]:
    """Writes the files, and returns the output names and the result of the check.

    `get_onnx_export_errors` must return no error for `model`.

    Raises:
      UserError: if the conversion fails, or onnxruntime's outputs differ from longseq's.
    """
    # onnx and onnxruntime cannot open remote paths.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _write_graph(model, directory / MODEL_FILE)
        report = _check_graph(model, directory / MODEL_FILE)
        _write_tokenizer(model, directory)
        _write_metadata(model, directory / METADATA_FILE)
        output_directory.mkdir(parents=True, exist_ok=True)
        for file in sorted(directory.iterdir()):
            with file.open("rb") as source, (output_directory / file.name).open("wb") as target:
                shutil.copyfileobj(source, target)
    return report


def _write_graph(model: SavedModel, path: Path) -> None:
    try:
        proto = network.convert_model(model)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # jax2onnx raises many exception types for an unsupported operation.
        raise _create_error(f"the conversion failed with {error!r}") from error
    is_external = sum(x.nbytes for x in model.weights.values()) > MAX_EMBEDDED_BYTES
    onnx.save_model(proto, path, save_as_external_data=is_external, location=f"{path.name}.data")


def _write_tokenizer(model: SavedModel, directory: Path) -> None:
    if get_tokenizer_export_errors(model.tokenizer):
        model.tokenizer.save(directory)
        return
    # Without segments, the tokenizer returns no token_type_ids. The graph derives them.
    config = dataclasses.replace(model.config, segments=0)
    export_tokenizer(dataclasses.replace(model, config=config), directory)


def _write_metadata(model: SavedModel, path: Path) -> None:
    task, tokenizer = model.task, model.tokenizer
    if isinstance(task, QuestionAnswering):
        task = task.resolve_defaults(model.config)
    metadata = {
        "task": settings.to_tagged_dict(task, "name"),
        "max_length": model.config.max_length,
        "cls_id": tokenizer.cls_id if tokenizer.add_bos_token else None,
        "sep_id": tokenizer.sep_id,
        "mask_id": tokenizer.mask_id,
        "pair_separators": tokenizer.pair_separators,
    }
    path.write_text(json.dumps(metadata, indent=2) + "\n")


def _check_graph(model: SavedModel, path: Path) -> dict[str, Any]:
    """Compares onnxruntime with longseq on a short, a medium and a full-length input."""
    config = dataclasses.replace(model.config, **network.EXECUTION_SETTINGS)
    compute_expected = functools.partial(
        jax.jit(functools.partial(network.compute_outputs, model, config)),
        jax.device_put(model.weights),
    )
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no other base class.
        raise _create_error(f"onnxruntime cannot load the graph: {error}") from None
    has_clusters = create_adapter(config).get_routed_layers() or any(
        name.endswith("centroids") for name in model.weights
    )
    rng, errors = np.random.default_rng(0), []
    lengths = sorted(
        {min(24, config.max_length), max(config.max_length // 3, 4), config.max_length}
    )
    for length in lengths:
        _log.info("Comparing onnxruntime with longseq on %d tokens", length)
        for _ in range(_CLUSTERED_ATTEMPTS if has_clusters else 1):
            example = _sample_example(model, length, rng)
            difference, name = _compare_outputs(model, session, compute_expected, example)
            if difference <= TOLERANCE:
                break
        else:
            raise _create_error(
                f"on {length} tokens, onnxruntime's {name} differs from longseq's by "
                f"{difference:.2g} of its magnitude, above the tolerance of {TOLERANCE}"
            )
        errors.append(difference)
    outputs = [x.name for x in session.get_outputs()]
    return {"outputs": outputs, "checked_lengths": lengths, "max_relative_error": max(errors)}


def _sample_example(
    model: SavedModel, length: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns the features that longseq computes for `length` random tokens."""
    tokenizer, head = model.tokenizer, HEADS[model.task.name]
    converter = FeatureConverter(tokenizer, model.config)
    prefix_length = converter.bos_token_count
    ids = converter.add_special_tokens(
        rng.choice(tokenizer.non_special_ids, length - prefix_length - 1)
    )
    max_prefix_length = network.create_graph_features(model).max_prefix_length or length
    second_start = max(min(length // 3, max_prefix_length), 1 + tokenizer.pair_separators)
    if not head.has_pairs:
        return converter.convert(ids, prefix_length)
    ids[second_start - tokenizer.pair_separators : second_start] = tokenizer.sep_id
    example = converter.convert(ids, second_start if head.has_questions else prefix_length)
    is_second = example["mask"] & (np.arange(len(example["mask"])) >= second_start)
    return example | {"segments": is_second.astype(np.int32)}


def _compare_outputs(
    model: SavedModel,
    session: onnxruntime.InferenceSession,
    compute_expected: Callable[..., dict[str, Any]],
    example: dict[str, np.ndarray],
) -> tuple[float, str]:
    """Returns the largest relative error, and the name of its output."""
    batch, length = {name: x[None] for name, x in example.items()}, example["mask"].sum()
    with jax.default_matmul_precision("highest"):
        expected_outputs = jax.device_get(compute_expected(batch))
    inputs = [batch[name][:, :length].astype(np.int64) for name in ("ids", "mask")]
    try:
        outputs = session.run(list(expected_outputs), dict(zip(INPUT_NAMES, inputs, strict=True)))
    except Exception as error:
        raise _create_error(f"onnxruntime cannot run the graph: {error}") from None
    errors = []
    for (name, expected), actual in zip(expected_outputs.items(), outputs, strict=True):
        if name not in HEADS[model.task.name].pooled_outputs:
            expected = expected[:, :length]
        difference = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1)
        errors.append((float(np.nan_to_num(difference, nan=np.inf)), name))
    return max(errors)


def _create_error(cause: str) -> UserError:
    return UserError(f"cannot export with --format=onnx: {cause.splitlines()[0][:500]}")
