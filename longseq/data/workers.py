"""A pool of worker processes, one for each core, that do not outlive their parent."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor

from longseq.errors import UserError

# The parent cannot parse records fast enough for more workers.
MAX_WORKER_COUNT = 32
_PARENT_POLL_SECONDS = 0.5


def get_worker_count() -> int:
    import loky

    return min(loky.cpu_count(), MAX_WORKER_COUNT)


@contextlib.contextmanager
def create_process_pool(worker_count: int) -> Iterator[Executor]:
    """Unlike multiprocessing's workers, loky's neither fork JAX nor rerun the user's script."""
    import loky

    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_start_watchdog,
        initargs=(os.getpid(),),
        env={"TOKENIZERS_PARALLELISM": "false"},
    )
    try:
        yield pool
    except BrokenExecutor as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"a tokenizer process failed. Rerun the command to resume: {cause}"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start_watchdog(parent_id: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
