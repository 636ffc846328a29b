"""Dispatches a subcommand, prints its result as JSON, and reports errors without a traceback."""

import gc
import importlib
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

from absl import flags

from longseq.cli.runtime import enable_compile_cache, tune_malloc
from longseq.data.cache import get_cache_root
from longseq.errors import Interrupted, UserError, report_out_of_memory

COMMANDS = {
    "train": "train a model, or resume its run",
    "evaluate": "compute a model's metrics on a dataset",
    "predict": "write a model's prediction for each input",
    "embed": "write an embedding of each text",
    "score": "score saved predictions",
    "convert": "import a checkpoint, extend its context, or change its attention scheme",
    "export": "export a model as a Transformers checkpoint or to ONNX",
    "tokenizer": "train a SentencePiece tokenizer",
    "inspect": "report dataset statistics, or plot an attention map or training curves",
    "plan": "estimate a run's FLOPs, memory and communication on a device topology",
    "demo": "pretrain a tiny BigBird on the Python documentation",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_USAGE = "\n".join(
    [
        "usage: longseq COMMAND [--flag=value ...]\n",
        *(f"  {name:<11}{summary}" for name, summary in COMMANDS.items()),
        "\n`longseq COMMAND --help` lists a command's flags.",
    ]
)


def _escape_control_characters(message: str) -> str:
    """Prevents terminal escape sequences in ids and paths that come from input files."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], message)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # On a terminal, first erase any progress bar. Its next update redraws it.
        erase_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        return erase_line + _escape_control_characters(super().format(record))


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_USAGE)
        return 0
    try:
        if argv[0] not in COMMANDS:
            raise UserError(f"{argv[0]!r} is not a command. Choose from {', '.join(COMMANDS)}")
        command = importlib.import_module(f"longseq.cli.{argv[0]}")
        # In a multi-host job, only process 0 returns a result.
        with report_out_of_memory(argv[0] == "train"):
            result = command.run(list(argv[1:]))
        if result:
            print(json.dumps(result))
    except (UserError, flags.Error, OSError) as error:
        print(f"longseq: error: {_escape_control_characters(str(error))}", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        print(f"longseq: {interruption}", file=sys.stderr)
        return interruption.exit_code
    return 0


def run() -> None:
    # A KeyboardInterrupt can be swallowed inside JAX. All writes are crash-safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tune_malloc()
    # Imports and tracing allocate millions of long-lived objects, which each GC pass would rescan.
    gc.set_threshold(50_000)
    # JAX reads these at import. Existing environment variables take precedence.
    enable_compile_cache(get_cache_root() / "xla")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX rejects both names at once.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # As `longseq plan` assumes.
    logger = logging.getLogger("longseq")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Orbax logs a failed save from each of its threads, and then raises the cause.
    for name in "absl", "asyncio":
        logging.getLogger(name).disabled = True
    # Libraries read absl's global flags, which this command does not parse.
    flags.FLAGS.mark_as_parsed()
    exit_code = main(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)
