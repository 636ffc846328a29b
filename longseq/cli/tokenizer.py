"""longseq tokenizer --data=PATH --vocab_size=N --output=DIRECTORY

Trains a SentencePiece tokenizer, which runs can share through --config.data.tokenizer=DIRECTORY.
"""

from typing import Any

from absl import flags

from longseq.cli.model_flags import define_reader_flags, get_data_source
from longseq.cli.parsing import define_data_flag, parse_flags
from longseq.errors import SettingError
from longseq.outputs import create_output_directory


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_data_flag(flag_values)
    define_reader_flags(flag_values, ("text",))
    flags.DEFINE_integer("vocab_size", 32768, "the maximum vocabulary size", 1, None, flag_values)
    flags.DEFINE_string("output", None, "the output directory; must be new or empty", flag_values)
    parse_flags(flag_values, argv, __doc__, "data", "output")

    from longseq.data.tokenizers.vocabulary import train_tokenizer

    source = get_data_source(flag_values, flag_values.data)
    with create_output_directory(flag_values.output) as output:
        try:
            tokenizer = train_tokenizer(source, flag_values.vocab_size)
        except SettingError as error:
            raise SettingError("--vocab_size", error.message) from None
        output.mkdir(parents=True, exist_ok=True)
        tokenizer.save(output)
        return {"tokenizer": str(output), "vocab_size": tokenizer.size}
