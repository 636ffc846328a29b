"""Streaming reader for JSON Lines, concatenated JSON objects and JSON arrays."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from longseq.data.readers.files import DataFile
from longseq.data.record import Record, check_size
from longseq.errors import UserError

MAX_NESTING = 100

# Joining files with `cat` leaves their byte-order marks between records.
_WHITESPACE = re.compile(r"[\s\ufeff]*")
# An error this close to the buffer's end may be a literal or escape that the next block completes.
_MAX_LITERAL_LENGTH = 16


def read_json(file: DataFile) -> Iterator[Record]:
    scanner = _Scanner(file)
    if not scanner.skip("["):
        may_be_table = file.suffix == ".json"
        while scanner.peek():
            record = scanner.read_record(scanner.location)
            is_only_object = may_be_table and not scanner.peek()
            if is_only_object and (rows := _to_table_rows(record.fields, file.header_names)):
                yield from (Record(row, f"{file}:row {n}") for n, row in enumerate(rows, 1))
            else:
                yield record
            may_be_table = False
        return
    if not scanner.skip("]"):
        for item_number in itertools.count(1):
            scanner.peek()
            yield scanner.read_record(f"{scanner.location} (item {item_number})")
            if scanner.skip("]"):
                break
            if not scanner.skip(","):
                raise UserError(
                    f"{scanner.location}: broken JSON: no ',' or ']' after item {item_number}"
                )
    if scanner.peek():
        raise UserError(f"{scanner.location}: broken JSON: more follows the end of the array")


def _to_table_rows(table: dict[str, Any], header_names: frozenset[str]) -> list[dict] | None:
    """The rows of an object that holds a table, in any orientation of pandas' `to_json`."""
    values, data = list(table.values()), table.get("data")
    rows: list[Any] = []
    if isinstance(data, list) and isinstance(columns := table.get("columns"), list):  # "split"
        if all(isinstance(row, list) and len(row) == len(columns) for row in data):
            rows = [dict(zip(map(str, columns), row, strict=True)) for row in data]
    elif header_names.isdisjoint(map(str.casefold, table)):  # "table" or "index"
        rows = data if isinstance(data, list) else values * all(map(str.isdecimal, table))
    elif all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):  # "columns"
        rows = [{name: column[index] for name, column in table.items()} for index in values[0]]
    elif all(isinstance(x, list) and len(x) == len(values[0]) for x in values):
        rows = [dict(zip(table, row, strict=True)) for row in zip(*values, strict=True)]
    is_table = rows and all(isinstance(row, dict) for row in rows)
    return rows if is_table and not header_names.isdisjoint(map(str.casefold, rows[0])) else None


class _Scanner:
    """A cursor over a file that holds little more than one record in memory."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._blocks = file.read_blocks()
        self._decoder = json.JSONDecoder(object_pairs_hook=_build_unique_dict)
        self._buffer = ""
        self._position = 0
        self._line = 1

    @property
    def location(self) -> str:
        return f"{self._file}:{self._line}"

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at EOF."""
        while True:
            if whitespace := _WHITESPACE.match(self._buffer, self._position):
                self._advance_to(whitespace.end())
            if self._position < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        is_match = self.peek() == character
        self._position += is_match
        return is_match

    def read_record(self, location: str) -> Record:
        if self.peek() != "{":
            actual = self._buffer[self._position : self._position + 30].partition("\n")[0]
            actual = repr(actual) if actual else "the end of the file"
            raise UserError(
                f'{location}: expected a JSON object like {{"text": ...}}, got {actual}'
            )
        depth_message = (
            f"{location}: the record is nested deeper than the limit of {MAX_NESTING} levels"
        )
        try:
            fields, end = self._decode_object(location)
        except RecursionError:
            raise UserError(depth_message) from None
        is_flat = {dict, list}.isdisjoint(map(type, fields.values()))
        if not is_flat and _get_nesting_depth(fields) > MAX_NESTING:
            raise UserError(depth_message)
        check_size(end - self._position, location)
        self._advance_to(end)
        return Record(fields, location)

    def _decode_object(self, location: str) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                message = f"{error.msg.removesuffix(' at')} at line {line}"
                message += f", character {error.pos - self._position + 1} of the record"
                near_end = len(self._buffer) - error.pos < _MAX_LITERAL_LENGTH
                if near_end or error.msg.startswith("Unterminated string"):
                    check_size(len(self._buffer) - self._position, location)
                    if self._fill_buffer():
                        continue
            except ValueError as error:
                message = str(error)
            raise UserError(f"{location}: broken JSON: {message}")

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill_buffer(self) -> bool:
        """At least doubles the unread buffer, so that retrying a long record takes linear time."""
        parts = [self._buffer[self._position :]]
        added_count = 0
        for block in self._blocks:
            parts.append(block)
            added_count += len(block)
            if added_count >= len(parts[0]):
                break
        self._buffer, self._position = "".join(parts), 0
        return added_count > 0


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once in an object")
    return fields


def _get_nesting_depth(fields: dict[str, Any]) -> int:
    level: list[Any] = [fields]
    depth = 0
    while level:
        children = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for x in itertools.chain.from_iterable(children) if isinstance(x, dict | list)]
        depth += 1
    return depth
