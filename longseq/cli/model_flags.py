"""Flags for reading data (field names, encoding) and for running inference with a saved model."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from absl import flags

from longseq.cli.parsing import define_data_flag
from longseq.cli.runtime import define_cluster_flags
from longseq.data.cache import get_cache_root
from longseq.data.records import FIELD_NAMES, DataSource
from longseq.outputs import ResumableFile, create_resumable_file

if TYPE_CHECKING:
    from longseq.api import Model


_MESH_AXES = "fsdp", "sequence", "tensor"
_TASK_FLAGS: dict[str, tuple[Callable[..., object], str]] = {
    "answer_tokens": (flags.DEFINE_integer, "qa: the maximum answer length in tokens"),
    "no_answer_threshold": (flags.DEFINE_float, "qa: abstain above this no_answer_score"),
    "abstain": (
        flags.DEFINE_bool,
        "qa: allow no answer; by default unless the data always has one",
    ),
    "truncate": (flags.DEFINE_bool, "classification: drop the tokens past model.max_length"),
    "pooling": (flags.DEFINE_string, "embedding and classification: mean or cls"),
    "passage_tokens": (flags.DEFINE_integer, "embedding: the length of a dense model's passages"),
    "summarize_windows": (flags.DEFINE_bool, "summarization: combine the summaries of windows"),
    "beams": (flags.DEFINE_integer, "generation: the beam count; 1 is greedy decoding"),
    "max_tokens": (flags.DEFINE_integer, "generation: the maximum number of new tokens"),
    "min_tokens": (flags.DEFINE_integer, "generation: the minimum number of new tokens"),
    "length_penalty": (flags.DEFINE_float, "generation: higher favours longer outputs"),
    "early_stop": (flags.DEFINE_string, "generation: when_full, when_unlikely or never"),
    "no_repeat_ngram": (flags.DEFINE_integer, "generation: block repeated n-grams of this size"),
    "temperature": (flags.DEFINE_float, "generation: above 0 enables sampling, with --beams=1"),
    "top_k": (flags.DEFINE_integer, "generation: sample from the k most probable tokens"),
    "top_p": (flags.DEFINE_float, "generation: the probability mass for nucleus sampling"),
    "sampling_seed": (flags.DEFINE_integer, "generation: the random seed for sampling"),
    "rouge": (flags.DEFINE_string, "summarization: unicode, official or scrolls"),
}


def define_reader_flags(
    flag_values: flags.FlagValues, names: tuple[str, ...] = FIELD_NAMES
) -> None:
    for name in names:
        help_text = f"the field to read as {name!r}; by default the model's, else {name!r}"
        flags.DEFINE_string(f"{name}_field", None, help_text, flag_values)
    flags.DEFINE_string(
        "encoding", None, "the text encoding, such as cp1252; by default detected", flag_values
    )


def get_field_flags(flag_values: flags.FlagValues) -> dict[str, str]:
    defined_names = (name for name in FIELD_NAMES if f"{name}_field" in flag_values)
    return {name: field for name in defined_names if (field := flag_values[f"{name}_field"].value)}


def get_data_source(flag_values: flags.FlagValues, path: str) -> DataSource:
    return DataSource(path, get_field_flags(flag_values), flag_values.encoding)


def define_inference_flags(
    flag_values: flags.FlagValues,
    field_names: tuple[str, ...] = FIELD_NAMES,
    task_keys: Iterable[str] = _TASK_FLAGS,
) -> None:
    flags.DEFINE_string("model", None, "a run or model directory", flag_values)
    define_data_flag(flag_values)
    define_reader_flags(flag_values, field_names)
    flags.DEFINE_integer(
        "batch_size",
        None,
        "examples per batch; by default set by sequence length",
        1,
        None,
        flag_values,
    )
    help_text = "the compute dtype; by default bfloat16 on an accelerator, else float32"
    flags.DEFINE_enum("dtype", None, ["float32", "bfloat16"], help_text, flag_values)
    for axis in _MESH_AXES:
        flags.DEFINE_integer(
            f"mesh_{axis}", None, "the size of this mesh axis", 1, None, flag_values
        )
    define_cluster_flags(flag_values)
    for name in task_keys:
        define_flag, help_text = _TASK_FLAGS[name]
        define_flag(name, None, help_text, flag_values=flag_values)


def load_model_from_flags(flag_values: flags.FlagValues) -> "Model":
    from longseq.api import load

    mesh = {axis: flag_values[f"mesh_{axis}"].value for axis in _MESH_AXES}
    task_settings = {key: flag_values[key].value for key in _TASK_FLAGS if key in flag_values}
    return load(flag_values.model, mesh, dtype=flag_values.dtype, **task_settings)


def load_model_for_output(
    flag_values: flags.FlagValues, stack: contextlib.ExitStack
) -> tuple["Model", ResumableFile | None]:
    """Also returns the unfinished --output, which only the main process writes."""
    from longseq import multihost

    with multihost.synchronize_errors():
        output = None
        if multihost.is_main_process():
            staging_directory = get_cache_root() / "outputs"
            output = stack.enter_context(
                create_resumable_file(flag_values.output, staging_directory)
            )
        return load_model_from_flags(flag_values), output


def start_output(output: ResumableFile | None, command: str, model: "Model", data: Any) -> int:
    """Returns the number of records that an interrupted run of the same job has finished."""
    from longseq import multihost
    from longseq.data.dataset import compute_row_digest

    checksum = model.compute_checksum()
    with multihost.synchronize_errors():
        if output:
            content = getattr(data, "content_key", data.digest)
            output.start(compute_row_digest([command, checksum, model.task, model.config, content]))
        return multihost.allgather_json(output and output.record_count)[0]
