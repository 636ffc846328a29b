"""longseq embed --model=MODEL --data=PATH --output=FILE.npy

Writes a [records, width] float32 array: the L2-normalized embedding of each `text`, in order.
"""

import contextlib
import io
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


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    define_inference_flags(flag_values, ("text",), ("pooling", "passage_tokens"))
    flags.DEFINE_string("output", None, "the .npy file; must not exist", flag_values)
    parse_flags(flag_values, argv, __doc__, "model", "data", "output")
    initialize_distributed(flag_values)

    import numpy as np

    from longseq import multihost

    with contextlib.ExitStack() as stack:
        model, output = load_model_for_output(flag_values, stack)
        texts = model.read_texts(
            flag_values.data, get_field_flags(flag_values), flag_values.encoding
        )
        start, shape = start_output(output, "embed", model, texts), (len(texts), model.config.width)
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        for vectors in model.embed_blocks(texts, flag_values.batch_size, start):
            with multihost.synchronize_errors():
                if output:
                    prefix = b"" if output.record_count else header.getvalue()
                    output.append(prefix + vectors.astype("<f4").tobytes(), len(vectors))
    result = {"output": str(storage.resolve_path(flag_values.output)), "shape": shape}
    return result if output else {}
