"""longseq predict --model=MODEL --data=PATH --output=FILE

Writes one JSON line for each input, in order. For lm, the field `text` is the prompt.
The same command resumes after an interruption.
"""

import contextlib
import json
from typing import Any

from absl import flags

from longseq import storage
from longseq.cli.model_flags import (
    define_inference_flags,
    get_field_flags,
    load_model_for_output,
    start_output,
)
from longseq.cli.parsing import parse_flags
from longseq.cli.runtime import initialize_distributed
from longseq.errors import UserError
from longseq.outputs import ResumableFile


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_inference_flags(flag_values)
    flags.DEFINE_string("output", None, "the output file; must not exist", flag_values)
    flags.DEFINE_bool("submission", False, "qa: use the dataset's submission format", flag_values)
    parse_flags(flag_values, argv, __doc__, "model", "data", "output")
    initialize_distributed(flag_values)

    from longseq import multihost

    with contextlib.ExitStack() as stack:
        model, output = load_model_for_output(flag_values, stack)
        if flag_values.submission and model.task.name != "qa":
            raise UserError(f"--submission requires a qa model, got task.name={model.task.name}")
        data = model.read_dataset(
            flag_values.data, get_field_flags(flag_values), flag_values.encoding, is_prediction=True
        )
        record_count = start_output(output, "predict", model, data)
        with multihost.synchronize_errors():
            blocks = model.predict_blocks(data, flag_values.batch_size, record_count)
        for records in blocks:
            with multihost.synchronize_errors():
                if output:
                    lines = "".join(json.dumps(record) + "\n" for record in records)
                    output.append(lines.encode(), len(records))
        if output is None:
            return {}
        if flag_values.submission:
            _convert_to_submission(output, data)
    path = storage.resolve_path(flag_values.output)
    return {"output": str(path), "predictions": output.record_count}


def _convert_to_submission(output: ResumableFile, data: Any) -> None:
    from longseq.metrics.submissions import submission

    with output.path.open("rb") as file:
        records = [json.loads(line) | {"nbest": None} for line in file]
    output.set_final_content(json.dumps(submission(data.source, records)).encode())
