"""longseq convert --source=SOURCE --attention=bigbird --max_length=4096 --output=MODEL

Imports a Transformers checkpoint, such as ModernBERT, RoBERTa, BART or Llama, or loads a longseq
model, and changes its attention scheme or maximum length.
--config.model.KEY=VALUE overrides any other model setting.
"""

from typing import Any

from absl import flags

from longseq.cli.config_flag import apply_overrides, split_overrides
from longseq.cli.parsing import parse_flags
from longseq.errors import UserError
from longseq.outputs import create_output_directory


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    flags.DEFINE_string(
        "source", None, "a hub NAME[@REVISION], a Transformers directory or a model", flag_values
    )
    flags.DEFINE_string(
        "attention", None, "the attention scheme; by default the source's", flag_values
    )
    help_text = "the maximum sequence length; by default 4,096 for a new sparse scheme"
    flags.DEFINE_integer("max_length", None, help_text, flag_values=flag_values)
    help_text = "context extension: gated (window attention) or plain; by default set by the source"
    flags.DEFINE_enum("recipe", None, ["gated", "plain"], help_text, flag_values)
    flags.DEFINE_string("output", None, "the output directory; must be new or empty", flag_values)
    help_text = "unsupported keys in the source's JSON files to ignore"
    flags.DEFINE_list("ignore_settings", None, help_text, flag_values)
    overrides, other_args = split_overrides(argv)
    parse_flags(flag_values, other_args, __doc__, "source", "output")
    for override in overrides:
        if "config.model." not in override or "config.model.size" in override:
            raise UserError(
                f"{override} does not apply: convert accepts only --config.model.* keys, "
                "except model.size"
            )

    from longseq.checkpoint import saved_model
    from longseq.checkpoint.source import open_source
    from longseq.checkpoint.warm_start import convert_model
    from longseq.config import task_config

    config = task_config("mlm")
    config.model.attention.scheme, config.model.max_length = (
        flag_values.attention,
        flag_values.max_length,
    )
    config.model.source_length = 0 if flag_values.recipe == "plain" else None
    model_overrides = apply_overrides(config, overrides).model.to_dict()
    with create_output_directory(flag_values.output) as output:
        model, report = convert_model(
            open_source(flag_values.source, flag_values.ignore_settings or ()),
            model_overrides,
            flag_values.recipe == "gated",
        )
        saved_model.save_model(output, model)
        summary = {"attention": model.config.attention.name, "max_length": model.config.max_length}
        summary |= {"has_untrained_head": model.has_untrained_head}
        return {"model": str(output), "task": model.task.name, **summary, **report}
