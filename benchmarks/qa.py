"""Scores and times `longseq predict` end to end, against Transformers on overlapping windows.

python -m benchmarks.qa --data=PATH --models=MODEL,MODEL --output=DIRECTORY
"""

from pathlib import Path

from absl import app, flags, logging

from benchmarks import timing
from longseq.data.qa.readers import read_questions
from longseq.metrics.qa import compute_question_f1s, get_document_groups, score
from longseq.metrics.submissions import read_predictions

_DATA = flags.DEFINE_string("data", None, "Questions.", required=True)
_MODELS = flags.DEFINE_list("models", None, "longseq models.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "Directory that caches predictions.", required=True)
_PEER = flags.DEFINE_string("peer", "deepset/tinyroberta-squad2", "Transformers' model.")
_ANSWER_TOKENS = flags.DEFINE_integer(
    "answer_tokens", 30, "Maximum answer length in tokens, for all models."
)


def main(_: list[str]) -> None:
    questions, output_directory = read_questions(_DATA.value), Path(_OUTPUT.value)
    output_directory.mkdir(parents=True, exist_ok=True)
    commands = {"Transformers": ["benchmarks.qa_peer", f"--model={_PEER.value}"]}
    commands["Transformers, truncated"] = [*commands["Transformers"], "--truncate"]
    commands |= {Path(m).name: ["longseq", "predict", f"--model={m}"] for m in _MODELS.value}
    groups = get_document_groups(questions)
    rows, f1s, seconds = [], {}, {}
    for name, command in commands.items():
        file, row = output_directory / f"{name}.jsonl", {"model": name}
        if not file.exists():
            shared_flags = f"--data={_DATA.value}", f"--answer_tokens={_ANSWER_TOKENS.value}"
            seconds[name] = timing.run_module(*command, *shared_flags, f"--output={file}").seconds
        predictions = read_predictions(str(file), questions.layout)
        scores, f1s[name] = (
            score(questions, predictions),
            compute_question_f1s(questions, predictions),
        )
        row["F1"] = "{:.1f} ({:.1f} to {:.1f})".format(scores["f1"], *scores["f1_interval"])
        row["over Transformers"] = timing.format_gain(f1s[name] - f1s["Transformers"], groups)
        if len(f1s) > 2:
            row["over truncated"] = timing.format_gain(
                f1s[name] - f1s["Transformers, truncated"], groups
            )
        if name in seconds:
            row["seconds"] = f"{seconds[name]:.0f}"
        if name in seconds and "Transformers" in seconds:
            row["speed"] = f"{seconds['Transformers'] / seconds[name]:.2f}x"
        logging.info("%s", row)
        rows.append(row)
    print(f"{timing.describe_machine('torch', 'transformers')}; {len(questions)} questions.\n")
    print(timing.format_markdown_table(rows))


if __name__ == "__main__":
    app.run(main)
