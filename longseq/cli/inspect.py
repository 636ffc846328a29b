"""longseq inspect --data=PATH [--eval=PATH] [--config=qa:bigbird,small | --model=MODEL]
longseq inspect --config=mlm:combiner,tiny | --model=MODEL --output=links.png [--text=PATH]
longseq inspect --run=RUN [--run=OTHER] [--output=curves.png]

Reports dataset statistics, plots an attention map, or plots training curves.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from absl import flags

from longseq import storage
from longseq.cli.config_flag import define_config_flag, read_run_config, split_overrides
from longseq.cli.model_flags import define_reader_flags, get_data_source, get_field_flags
from longseq.cli.parsing import define_data_flag, parse_flags
from longseq.errors import UserError, require_choice
from longseq.outputs import create_output_file

if TYPE_CHECKING:
    from longseq.checkpoint.saved_model import SavedModel

_IMAGE_SUFFIXES = ".png", ".svg", ".pdf"
_DEFAULT_SEQ_LEN = 4096
# The flags that each mode accepts, besides --*_field and --encoding.
_FLAGS_BY_MODE = {
    "a run": {"run", "output"},
    "data": {"data", "eval", "examples", "config", "model"},
    "attention": {"output", "text", "layer", "head", "config", "model"},
}


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_data_flag(flag_values)
    flags.DEFINE_string("eval", None, "held-out data, to check for overlap", flag_values)
    flags.DEFINE_integer("examples", 3, "training examples to decode", 0, None, flag_values)
    define_config_flag(flag_values)
    flags.DEFINE_string("model", None, "a run or model directory, instead of --config", flag_values)
    flags.DEFINE_string(
        "text", None, "a text file, or the first --text_field of records", flag_values
    )
    flags.DEFINE_integer(
        "layer", None, "by default 0, or the first cluster layer", None, None, flag_values
    )
    flags.DEFINE_integer("head", 0, "the index of the head to plot", None, None, flag_values)
    flags.DEFINE_multi_string("run", None, "a run directory; repeat to compare runs", flag_values)
    flags.DEFINE_string(
        "output", None, f"a new image file: {', '.join(_IMAGE_SUFFIXES)}", flag_values
    )
    define_reader_flags(flag_values)
    overrides, other_args = split_overrides(argv)
    parse_flags(flag_values, other_args, __doc__)

    mode = (
        "a run"
        if flag_values.run
        else "attention"
        if flag_values.output and not flag_values.data
        else "data"
    )
    present_flags = {
        name
        for name in flag_values
        if flag_values[name].present and not name.endswith(("_field", "encoding", "plugin"))
    }
    present_flags |= {"config"} if overrides else set()
    if unexpected := present_flags - _FLAGS_BY_MODE[mode]:
        raise UserError(f"--{min(unexpected)} does not apply when inspecting {mode}. See --help")
    if {"config", "model"} <= present_flags:
        raise UserError("pass either --config or --model, not both")
    if not flag_values.output:
        return (
            _inspect_runs(flag_values)[0]
            if flag_values.run
            else _inspect_data(flag_values, overrides)
        )

    suffix = storage.resolve_path(flag_values.output).suffix.lower()
    require_choice("--output's suffix", suffix, _IMAGE_SUFFIXES)
    with create_output_file(flag_values.output) as temp_path:
        result, draw = (
            _inspect_runs(flag_values)
            if flag_values.run
            else _inspect_attention(flag_values, overrides)
        )
        draw().savefig(temp_path, format=suffix[1:])
    return {"output": str(storage.resolve_path(flag_values.output)), **result}


def _inspect_runs(flag_values: flags.FlagValues) -> tuple[dict[str, Any], Any]:
    from longseq.inspection import curves

    logs = curves.read_logs(flag_values.run)
    return {"runs": curves.summarize_curves(logs)}, lambda: curves.draw_curves(logs)


def _inspect_data(flag_values: flags.FlagValues, overrides: list[str]) -> dict[str, Any]:
    from longseq.checkpoint import saved_model
    from longseq.inspection.data import create_data_report
    from longseq.tasks.features import FeatureConverter
    from longseq.train.config import DataConfig
    from longseq.train.inputs import choose_tokenizer

    config, source = (
        (None, None)
        if flag_values.model
        else read_run_config(flag_values.config or "mlm", overrides)
    )
    data = config.data if config else DataConfig()
    data_overrides: Any = {
        f"{name}_field": field for name, field in get_field_flags(flag_values).items()
    }
    data_overrides["encoding"] = flag_values.encoding or data.encoding
    data = dataclasses.replace(
        data,
        train=flag_values.data or data.train,
        mixture=None if flag_values.data else data.mixture,
        eval=flag_values.eval or data.eval,
        **data_overrides,
    )
    if data.mixture:
        raise UserError("data.mixture has several sources. Pass --data to inspect one of them")
    if not data.train:
        raise UserError("nothing to inspect: pass --data, --run, or --output for an attention map")
    sources = [data.get_source(path) for path in (data.train, data.eval) if path]
    if config:
        tokenizer = choose_tokenizer(dataclasses.replace(config, data=data), source)
        task, features = config.task, FeatureConverter(tokenizer, config.model)
    else:
        model = saved_model.load_model(flag_values.model)
        task, features = model.task, FeatureConverter(model.tokenizer, model.config)
        sources = [
            get_data_source(flag_values, x.path).with_default_fields(model.fields) for x in sources
        ]
    return create_data_report(task, features, sources, flag_values.examples)


def _inspect_attention(
    flag_values: flags.FlagValues, overrides: list[str]
) -> tuple[dict[str, Any], Any]:
    from pydoc_data.topics import topics

    from longseq.checkpoint import saved_model
    from longseq.data.documents import read_documents
    from longseq.inspection import attention_map

    model = (
        saved_model.load_model(flag_values.model)
        if flag_values.model
        else _create_untrained_model(flag_values.config, overrides)
    )
    if flag_values.text:
        text = "".join(next(read_documents(get_data_source(flag_values, flag_values.text))))
        (ids,) = model.tokenizer.encode([text])
    else:
        ids = model.tokenizer.encode([max(topics.values(), key=len)])[0][: _DEFAULT_SEQ_LEN - 2]
    head_map = attention_map.compute_attention_map(model, ids, flag_values.layer, flag_values.head)
    summary = attention_map.summarize_attention_map(head_map, model)
    return summary, lambda: attention_map.draw_attention_map(head_map, model)


def _create_untrained_model(reference: str | None, overrides: list[str]) -> "SavedModel":
    """Initializes a model as training would, with the byte tokenizer as the fallback."""
    import jax

    from longseq.checkpoint import saved_model
    from longseq.checkpoint.warm_start import transfer_weights
    from longseq.data.tokenizers.vocabulary import BYTES
    from longseq.train.inputs import choose_tokenizer

    config, source = read_run_config(reference or "mlm", overrides)
    if not (source or config.data.tokenizer or config.data.train or config.data.mixture):
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, tokenizer=BYTES))
    abstract_model = config.task.create_abstract_model(config.model)
    variables = jax.jit(abstract_model.init_variables)(jax.random.key(config.seed))
    variables |= transfer_weights(source, abstract_model).weights if source else {}
    return saved_model.SavedModel(
        config.task, config.model, choose_tokenizer(config, source), variables
    )
