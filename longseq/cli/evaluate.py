"""longseq evaluate --model=MODEL --data=PATH

Computes a model's metrics over an entire dataset.
"""

from typing import Any

from absl import flags

from longseq.cli.model_flags import define_inference_flags, get_field_flags, load_model_from_flags
from longseq.cli.parsing import parse_flags
from longseq.cli.runtime import initialize_distributed


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_inference_flags(flag_values)
    parse_flags(flag_values, argv, __doc__, "model", "data")
    initialize_distributed(flag_values)

    from longseq import multihost

    with multihost.synchronize_errors():
        model = load_model_from_flags(flag_values)
    metrics = model.evaluate(
        flag_values.data, get_field_flags(flag_values), flag_values.batch_size, flag_values.encoding
    )
    return metrics if multihost.is_main_process() else {}
