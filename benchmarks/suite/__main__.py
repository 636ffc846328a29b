"""Runs the suite and prints a Markdown table. All parts take about 35 minutes on 2 cores.

python -m benchmarks.suite [--data=PATH] [--parts=steps,short]
"""

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from absl import app, flags, logging

from benchmarks import timing
from benchmarks.suite import commands, pipeline, records, training
from benchmarks.suite.bench import SuiteContext
from longseq import hardware
from longseq.data.documents import read_documents
from longseq.data.records import DataSource

PARTS = {
    "steps": training.benchmark_steps,
    "short": training.benchmark_short_inputs,
    "depth": training.benchmark_compilation,
    "capacity": training.benchmark_max_length,
    "pipeline": pipeline.benchmark_pipeline,
    "records": records.benchmark_records,
    "commands": commands.benchmark_commands,
}
_PARTS = flags.DEFINE_list("parts", list(PARTS), "Parts of the suite to run.")
_DATA = flags.DEFINE_string("data", None, "Long documents; defaults to the pydoc topics.")
_FLAX = flags.DEFINE_string("flax_packages", None, "A directory with Transformers 4.57, for Flax.")


def main(_: list[str]) -> None:
    documents = list(
        map("".join, read_documents(DataSource(_DATA.value))) if _DATA.value else topics.values()
    )
    matmul_flops, rows = hardware.measure_matmul_flops("float32"), []
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LONGSEQ_CACHE"] = f"{directory}/cache"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{directory}/programs"
        for part in _PARTS.value:
            for row in PARTS[part](
                SuiteContext(Path(directory), documents, matmul_flops, _FLAX.value)
            ):
                rows.append(row.format_cells())
                logging.info("%s", " | ".join(rows[-1].values()))
    print(
        f"{timing.describe_machine('torch', 'transformers')}; {matmul_flops / 1e9:.0f} GFLOP/s.\n"
    )
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
