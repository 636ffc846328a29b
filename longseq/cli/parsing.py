"""Parses one command's absl flags."""

import sys

from absl import flags

from longseq.errors import UserError

# Repeating any other flag overrides it. Repeating one of these would silently drop an input.
_INPUT_FLAGS = "data", "predictions", "eval"


def parse_flags(
    flag_values: flags.FlagValues, argv: list[str], usage: str | None, *required_flags: str
) -> None:
    help_text = "a Python file or module that registers a task or scheme; may be repeated"
    flags.DEFINE_multi_string("plugin", None, help_text, flag_values)
    if {"-h", "--help"} & set(argv):
        print(usage)
        name_width = max(map(len, flag_values)) + 2
        for name in flag_values:
            flag = flag_values[name]
            default = "" if flag.default is None else f" (default: {flag.default})"
            print(f"  --{name:<{name_width}}{flag.help}{default}")
        sys.exit(0)
    if unexpected := flag_values(["longseq", *argv])[1:]:
        raise UserError(
            f"unexpected argument {unexpected[0]!r}. Flags are written --name=value, "
            "with globs quoted"
        )
    for name in _INPUT_FLAGS:
        if name in flag_values and flag_values[name].present > 1:
            raise UserError(
                f"--{name} takes one value, but was passed {flag_values[name].present} times"
            )
    for name in required_flags:
        if not flag_values[name].value:
            raise UserError(f"--{name} is required: {flag_values[name].help}")
    for name in flag_values.plugin or ():
        from longseq.plugins import load_plugin

        load_plugin(name)


def define_data_flag(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "data", None, "a file, a directory, a glob or tfds:NAME[:SPLIT]", flag_values
    )
