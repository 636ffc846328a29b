"""Which export formats can represent a model."""

from longseq.checkpoint.hf.exporting import get_transformers_export_errors
from longseq.checkpoint.onnx.support import get_onnx_export_errors
from longseq.checkpoint.saved_model import SavedModel


def describe_export_formats(model: SavedModel) -> str:
    """Names the usable formats, and the errors of the others. It needs no weights."""
    errors = {
        "safetensors": [],
        "transformers": get_transformers_export_errors(model),
        "onnx": get_onnx_export_errors(model.task, model.config),
    }
    usable = ", ".join(name for name, messages in errors.items() if not messages)
    unusable = (f". Not {name}: {'; '.join(x)}" for name, x in errors.items() if x)
    return f"The model will export with --format={usable}{''.join(unusable)}"
