"""The format-independent representation of question-answering data, and answer span search."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

# Character offsets [start, end) into the context.
Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Question:
    """A question, its context and, in labelled data, its answers.

    Attributes:
      context: not normalized, so that offsets index the input text.
      layout: the format name, which selects the metric and the submission format.
      answers: the references. None in unlabelled data, () if the question is unanswerable.
      kind: the gold answer type: "span", "none", "yes" or "no".
      spans: training targets. Empty if the answer does not occur in the context.
      units: HotpotQA's sentences, or Natural Questions' top-level long-answer candidates.
      gold_units: indices into `units`.
      choices: WikiHop's (candidate, mention spans) pairs.
      extra: format-specific annotations for the metric and the submission, or None. Must define
        `serialize()`, for the digest, and `selects_one_unit`.
    """

    id: str
    question: str
    context: str
    layout: str = "squad"
    answers: tuple[str, ...] | None = None
    kind: str = "span"
    spans: tuple[Span, ...] = ()
    units: tuple[Span, ...] = ()
    gold_units: tuple[int, ...] = ()
    choices: tuple[tuple[str, tuple[Span, ...]], ...] = ()
    extra: Any = None

    @property
    def selects_one_unit(self) -> bool:
        """Whether to predict the one unit that contains the answer, not a subset of `units`."""
        return self.extra is not None and self.extra.selects_one_unit


@dataclasses.dataclass(frozen=True)
class QuestionSet:
    """Questions of one format, with distinct ids.

    Attributes:
      repaired: the number of incorrect answer offsets that were moved to the answer text.
    """

    questions: Sequence[Question]
    layout: str = "squad"
    repaired: int = 0

    def __len__(self) -> int:
        return len(self.questions)

    @functools.cached_property
    def digest(self) -> str:
        """SHA-256 of the content, independent of the file name and the file type."""
        hasher = hashlib.sha256()
        context = None
        for question in self.questions:
            if question.context != context:
                context = question.context
                hasher.update(repr(context).encode())
            hasher.update(_serialize_question(question).encode())
        return hasher.hexdigest()


def _serialize_question(question: Question) -> str:
    """The version 1 digest text. Stored runs depend on every character, including the names."""
    extra = "None" if question.extra is None else question.extra.serialize()
    return (
        f"Question(id={question.id!r}, question={question.question!r}, context='', "
        f"layout={question.layout!r}, answers={question.answers!r}, kind={question.kind!r}, "
        f"spans={question.spans!r}, units={question.units!r}, "
        f"gold_units={question.gold_units!r}, choices={question.choices!r}, extra={extra})"
    )


# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words. Hangul attaches particles.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
)


def trim_span(context: str, start: int, end: int) -> Span:
    text = context[start:end]
    start += len(text) - len(text.lstrip())
    return start, start + len(text.strip())


def find_mentions(context: str, aliases: Iterable[str]) -> tuple[Span, ...]:
    """Sorted spans that match an alias at word boundaries, ignoring case and whitespace."""
    folded = _fold_case_cached(context)
    forms = {unicodedata.normalize(form, x) for x in aliases for form in ("NFC", "NFD")}
    spans = set()
    for words in {tuple(_fold_case(form).split()) for form in forms}:
        if not words or words[0] not in folded:
            continue
        pattern = re.compile(r"\s+".join(map(re.escape, words)))
        position = 0
        while match := pattern.search(folded, position):
            if not any(_is_inside_word(folded, offset) for offset in match.span()):
                spans.add(match.span())
            position = match.start() + 1
    return tuple(sorted(spans))


def find_nearest_span(context: str, text: str, start: int) -> Span | None:
    """The occurrence of `text` closest to `start`. Falls back to `find_mentions`."""
    indices = context.rfind(text, 0, start + len(text)), context.find(text, start)
    spans = [(index, index + len(text)) for index in indices if index >= 0]
    return min(
        spans or find_mentions(context, [text]), key=lambda x: abs(x[0] - start), default=None
    )


def _fold_case(text: str) -> str:
    """Preserves offsets: U+0130 is the only character that `str.lower` expands."""
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


# Consecutive searches usually share a context.
_fold_case_cached = functools.lru_cache(maxsize=1)(_fold_case)


def _is_inside_word(text: str, offset: int) -> bool:
    return 0 < offset < len(text) and all(
        unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)
        for character in text[offset - 1 : offset + 1]
    )
