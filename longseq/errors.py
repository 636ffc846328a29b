"""The exceptions that the command line reports without a traceback."""

import contextlib
import signal
from collections.abc import Collection, Iterator

TRAINING_MEMORY_ADVICE = (
    "Lower train.batch_size or model.max_length, raise train.accumulation, set model.remat=true, "
    "choose a smaller model, or shard it with mesh.fsdp or mesh.sequence"
)


class UserError(ValueError):
    """Invalid user input or configuration. The message names the cause."""


class SettingError(UserError):
    """An invalid value of the config key `key`. `prefix_error_key` adds the key's section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key} {message}")
        self.key = key
        self.message = message


class Interrupted(Exception):
    def __init__(self, signal_number: int, step: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"stopped by {name}, with step {step} saved. Rerun the command to resume.")
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def report_out_of_memory(is_training: bool) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        is_xla_error = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if isinstance(error, UserError) or not (is_xla_error or isinstance(error, MemoryError)):
            raise
        advice = (
            TRAINING_MEMORY_ADVICE if is_training else "Lower --batch_size or the model's length"
        )
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"out of memory ({cause or 'on the host'}). {advice}") from None


def require(condition: object, key: str, message: str) -> None:
    if not condition:
        raise SettingError(key, message)


def require_at_least(settings: object, minimum: int, *keys: str) -> None:
    """An unset (None) value passes."""
    for key in keys:
        value = getattr(settings, key)
        require(value is None or value >= minimum, key, f"must be at least {minimum}, got {value}")


def require_seed(key: str, seed: int) -> None:
    require(0 <= seed < 2**31, key, f"must be in [0, 2**31), got {seed}")


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, f"must be one of {', '.join(choices)}; got {value!r}")
