"""Parses lists and dicts that a table holds as text: JSON, or Python's or NumPy's repr."""

import ast
import json
import re
import warnings
from typing import Any

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
      | (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<constant>(?i:true|false|none|null|nan)\b)
      | (?P<call>(?:array|np\.\w+)\()
      | (?P<separator>,|dtype=(?:'[^']*'|\w+))
      | (?P<open>[\[({]) | (?P<close>[\])}]) | (?P<colon>:)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"true": True, "false": False}
_COLON = object()
_MAX_DEPTH = 10


def parse_container(text: str) -> list | dict | None:
    """The list or dict that `text` represents, else None. Tuples and sets become lists.

    `ast.literal_eval` is unsuitable: NumPy prints no commas, so it would read ['a' 'b'] as ['ab'].
    """
    text = text.strip()
    if not text.startswith(("[", "(", "{", "array(")):
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = _parse_repr(text)
        except (ValueError, SyntaxError, IndexError, TypeError):
            return None
    return value if isinstance(value, list | dict) else None


def _parse_repr(text: str) -> Any:
    stack: list[tuple[str, list]] = [("", [])]
    position = 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)) or len(stack) > _MAX_DEPTH:
            raise ValueError(f"unexpected character at {position}")
        position, kind = token.end(), token.lastgroup or ""
        if kind in ("open", "call"):
            stack.append((token[kind], []))
        elif kind == "close":
            value = _build_container(*stack.pop())
            stack[-1][1].append(value)
        elif kind != "separator":
            stack[-1][1].append(_parse_scalar(kind, token[kind]))
    ((_, (value,)),) = stack
    return value


def _parse_scalar(kind: str, text: str) -> Any:
    if kind == "colon":
        return _COLON
    if kind == "constant":
        return _CONSTANTS.get(text.lower())
    with warnings.catch_warnings(action="ignore"):  # About unknown escape sequences.
        return ast.literal_eval(text)


def _build_container(open_token: str, items: list) -> Any:
    if _COLON in items:
        if open_token != "{" or items[1::3] != [_COLON] * items.count(_COLON):
            raise ValueError("misplaced colon")
        return dict(zip(items[::3], items[2::3], strict=True))
    if len(open_token) > 1:  # array(...) or np.int64(...)
        (value,) = items
        return value
    return items
