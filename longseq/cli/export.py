"""longseq export --model=MODEL --output=DIRECTORY

Writes a Transformers checkpoint or an ONNX model, or lists the settings that the format lacks.
"""

import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from longseq.cli.parsing import parse_flags
from longseq.errors import UserError
from longseq.outputs import create_output_directory

if TYPE_CHECKING:
    from longseq.checkpoint.saved_model import SavedModel

_log = logging.getLogger(__name__)


def run(argv: list[str]) -> dict[str, Any]:
    flag_values = flags.FlagValues()
    flags.DEFINE_string("model", None, "a run or model directory", flag_values)
    flags.DEFINE_string("output", None, "the output directory; must be new or empty", flag_values)
    help_text = "transformers, onnx (encoders), or safetensors (any model, with longseq's names)"
    formats = ["transformers", "onnx", "safetensors"]
    flags.DEFINE_enum("format", "transformers", formats, help_text, flag_values)
    parse_flags(flag_values, argv, __doc__, "model", "output")

    from longseq.checkpoint import saved_model
    from longseq.checkpoint.hf.exporting import export_transformers, list_export_differences

    with create_output_directory(flag_values.output) as output:
        model = saved_model.load_model(flag_values.model)
        if flag_values.format == "safetensors":
            saved_model.save_model(output, model)
            return {"output": str(output), "weights": str(output / saved_model.WEIGHTS_FILE)}
        if flag_values.format == "onnx":
            return {"output": str(output), **_export_onnx(model, output)}
        hf_config = export_transformers(model, output)
        differences = list_export_differences(model)
        for difference in differences:
            _log.warning("%s", difference)
        architecture = hf_config["architectures"][0]
        return {"output": str(output), "architecture": architecture, "differences": differences}


def _export_onnx(model: "SavedModel", output_directory: Path) -> dict[str, Any]:
    from longseq.checkpoint.onnx.support import get_onnx_export_errors

    if errors := get_onnx_export_errors(model.task, model.config):
        raise UserError(
            f"cannot export with --format=onnx: {'; '.join(errors)}. "
            "--format=safetensors writes the weights under longseq's parameter names"
        )
    for package in "jax2onnx", "onnx", "onnxruntime":
        if not importlib.util.find_spec(package):
            raise UserError(
                f"--format=onnx needs {package}. Run `pip install '.[onnx]'` in longseq's checkout"
            )

    from longseq.checkpoint.onnx.exporting import export_onnx

    return export_onnx(model, output_directory)
