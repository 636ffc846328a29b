"""Times longseq's attention against PyTorch baselines, and prints a Markdown table.

python -m benchmarks.attention --lengths=4096 --schemes=bigbird
"""

from absl import app, flags

from benchmarks import timing
from benchmarks.attention_table import (
    HEAD_COUNT,
    HEAD_DIM,
    SCHEMES,
    AttentionBenchmark,
    Result,
    format_results,
)
from longseq import hardware

_LENGTHS = flags.DEFINE_list("lengths", "4096,16384,65536", "Multiples of 64, from 768 up.")
_SCHEMES = flags.DEFINE_list("schemes", list(SCHEMES), "The longseq schemes to time.")
_CAUSAL = flags.DEFINE_bool(
    "causal", False, "Time causal attention, for the schemes that support it."
)
_PEERS = flags.DEFINE_bool("peers", True, "Time the PyTorch baselines too.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timing rounds per implementation.", lower_bound=1)
_SLOW_LIMIT = flags.DEFINE_integer(
    "slow_limit", 16384, "Past this length, skip dense attention and Transformers."
)
_PLOT = flags.DEFINE_string("plot", None, "Output file for a plot of time and memory by length.")
flags.register_validator(
    _LENGTHS,
    lambda lengths: all(x.isdigit() and int(x) >= 768 and int(x) % 64 == 0 for x in lengths),
    "must be multiples of 64, from 768 up",
)
flags.register_validator(
    _SCHEMES, lambda names: set(names) <= set(SCHEMES), f"must be among {', '.join(SCHEMES)}"
)


def plot_results(results: list[Result], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for name in dict.fromkeys(x.name for x in results if x.backward):
        series = [x for x in results if x.name == name and x.backward]
        lengths = [x.length for x in series]
        (line,) = time_axes.loglog(lengths, [x.seconds for x in series], "o-", label=name)
        if series[0].temp_bytes is not None:
            memory_axes.loglog(
                lengths, [(x.temp_bytes or 0) / 1e6 for x in series], "o-", color=line.get_color()
            )
    ticks = sorted({x.length for x in results})
    for axes, label in (time_axes, "forward + backward, s"), (memory_axes, "temp memory, MB"):
        axes.set(xlabel="tokens", ylabel=label)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xticks([], minor=True)
    time_axes.legend(fontsize="small")
    figure.savefig(file)


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    machine = timing.describe_machine(*(["torch", "transformers"] if _PEERS.value else []))
    matmul_flops = hardware.measure_matmul_flops("float32")
    benchmark = AttentionBenchmark(
        _SCHEMES.value, _CAUSAL.value, _PEERS.value, _ROUNDS.value, _SLOW_LIMIT.value
    )
    results = [
        result for length in _LENGTHS.value for result in benchmark.measure_length(int(length))
    ]
    print(
        f"{machine}.\n"
        f"{'Causal' if _CAUSAL.value else 'Bidirectional'} attention, {HEAD_COUNT} heads of "
        f"{HEAD_DIM}, batch 1, float32; best of {_ROUNDS.value} interleaved rounds.\n"
        f"Roofline time is model FLOPs over the measured matmul rate, {matmul_flops / 1e9:.0f} "
        f"GFLOP/s. \"vs\" is the baseline's time over longseq's.\n"
        f"Dense attention and Transformers are skipped past {_SLOW_LIMIT.value:,} tokens.\n\n"
        f"{format_results(results, matmul_flops)}"
    )
    if _PLOT.value:
        plot_results(results, _PLOT.value)


if __name__ == "__main__":
    app.run(main)
