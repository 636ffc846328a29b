"""Opens a model to initialize from, in longseq's or Transformers' format."""

from collections.abc import Collection

from longseq import storage
from longseq.checkpoint import saved_model
from longseq.checkpoint.hf.importing import import_checkpoint
from longseq.checkpoint.saved_model import Source
from longseq.errors import UserError


def open_source(name: str, ignored_keys: Collection[str] = ()) -> Source:
    """Opens a run, a model directory, a Transformers directory or a Hugging Face Hub name."""
    if directory := saved_model.find_model_directory(name):
        return Source(
            saved_model.load_model(name),
            [],
            is_longseq_run="step" in saved_model.read_metadata(directory),
        )
    if storage.is_remote(name):
        raise UserError(
            f"{name} contains no {saved_model.SETTINGS_FILE}. "
            "To import a Transformers checkpoint, copy it to a local directory"
        )
    return import_checkpoint(name, ignored_keys)
