"""`--config`, and the `--config.KEY=VALUE` flags that override it."""

from typing import TYPE_CHECKING

from absl import flags
from ml_collections import ConfigDict, config_flags

from longseq import settings
from longseq.errors import UserError

if TYPE_CHECKING:
    from longseq.checkpoint.saved_model import Source
    from longseq.train.config import RunConfig

_PREFIXES = "--config.", "--noconfig."


def define_config_flag(flag_values: flags.FlagValues) -> None:
    help_text = "NAME[:SCHEME,SIZE], an ml_collections file, or a run's config.json"
    flags.DEFINE_string("config", None, help_text, flag_values)


def read_run_config(
    reference: str, overrides: list[str], default_dtype: str | None = None
) -> tuple["RunConfig", "Source | None"]:
    """Returns the config and its `init_from` source. `default_dtype` overrides the device's."""
    from longseq.config.files import read_config
    from longseq.config.resolve import resolve_run

    return resolve_run(apply_overrides(read_config(reference), overrides), default_dtype)


def split_overrides(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits `argv` into `--config.KEY=VALUE` overrides and the remaining arguments."""
    overrides: list[str] = []
    other_args: list[str] = []
    expects_value = False
    for argument in argv:
        is_key = argument.startswith(_PREFIXES)
        is_value = expects_value and not argument.startswith("--")
        if is_value:
            overrides[-1] += f"={argument}"
        else:
            (overrides if is_key else other_args).append(argument)
        expects_value = is_key and "=" not in argument
    return overrides, other_args


def apply_overrides(config: ConfigDict, overrides: list[str]) -> ConfigDict:
    known_keys = settings.flatten_dict(config.to_dict())
    # The last override of a key applies.
    overrides_by_key = {x.partition("=")[0].partition(".")[2]: x for x in overrides}
    overrides = list(overrides_by_key.values())
    for key, override in overrides_by_key.items():
        settings.require_known_key(key, known_keys)
        if override.partition("=")[2] == "None":
            config.update_from_flattened_dict({key: None})
    flag_values = flags.FlagValues()
    argv = ["longseq", *(override for override in overrides if not override.endswith("=None"))]
    config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
    try:
        flag_values(argv)
    except TypeError as error:
        raise UserError(str(error)) from None
    return flag_values.config
