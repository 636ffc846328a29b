"""The Transformers QA baseline: a short-context model on overlapping windows.

python -m benchmarks.qa_peer --model=NAME --data=PATH --output=FILE
"""

import json
from pathlib import Path

import torch
from absl import app, flags
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from longseq.data.qa.readers import read_questions

_MODEL = flags.DEFINE_string("model", None, "A hub name or directory.", required=True)
_DATA = flags.DEFINE_string("data", None, "Questions.", required=True)
_OUTPUT = flags.DEFINE_string("output", None, "A JSONL file.", required=True)
_ANSWER_TOKENS = flags.DEFINE_integer("answer_tokens", 30, "Maximum answer length in tokens.")
_TRUNCATE = flags.DEFINE_bool("truncate", False, "Read only the first window.")
_WINDOW, _OVERLAP, _BATCH_SIZE = 384, 128, 8


@torch.inference_mode()
def main(_: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(_MODEL.value)
    model = AutoModelForQuestionAnswering.from_pretrained(_MODEL.value).eval()
    questions = read_questions(_DATA.value).questions
    windows = tokenizer(
        [question.question.strip() for question in questions],
        [question.context for question in questions],
        truncation="only_second",
        max_length=_WINDOW,
        stride=_OVERLAP,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    best = [(-torch.inf, "")] * len(questions)
    # Sort by length to minimize padding.
    question_indices = windows["overflow_to_sample_mapping"]
    indices = (
        i
        for i, x in enumerate(question_indices)
        if not (_TRUNCATE.value and i and x == question_indices[i - 1])
    )
    order = sorted(indices, key=lambda i: len(windows["input_ids"][i]))
    for batch_start in range(0, len(order), _BATCH_SIZE):
        window_indices = order[batch_start : batch_start + _BATCH_SIZE]
        batch = {
            name: [windows[name][i] for i in window_indices] for name in tokenizer.model_input_names
        }
        out = model(**tokenizer.pad(batch, return_tensors="pt"))
        for i, start, end in zip(window_indices, out.start_logits, out.end_logits, strict=True):
            context_indices = [
                j for j, sequence_id in enumerate(windows.sequence_ids(i)) if sequence_id == 1
            ]
            scores = start[context_indices, None] + end[context_indices]
            is_valid_span = torch.ones_like(scores).triu().tril(_ANSWER_TOKENS.value - 1).bool()
            score, flat_index = scores.masked_fill(~is_valid_span, -torch.inf).flatten().max(0)
            offsets = [
                windows["offset_mapping"][i][context_indices[j]]
                for j in divmod(int(flat_index), len(context_indices))
            ]
            question_index = question_indices[i]
            text = questions[question_index].context[offsets[0][0] : offsets[1][1]].strip()
            best[question_index] = max(best[question_index], (float(score), text))
    records = (
        {"id": q.id, "prediction": text} for q, (_, text) in zip(questions, best, strict=True)
    )
    Path(_OUTPUT.value).write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    app.run(main)
