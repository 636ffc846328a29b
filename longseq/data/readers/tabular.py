"""Readers for CSV, TSV, Excel, Parquet and Arrow files."""

import csv
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from longseq.data.readers.files import DataFile
from longseq.data.record import MAX_RECORD_CHARACTERS, Record, check_size
from longseq.errors import UserError

# The cells of a row, and its location.
_Row = tuple[list[str], str]

_ARROW_BATCH_ROWS = 64  # Small, since one row may hold megabytes of text.
_MAX_TITLE_ROWS = 20
_MAX_HEADER_LENGTH = 2**16
_EXCEL_DELIMITER_HINT = re.compile(r"sep=(.)\n")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
# Short names with no space after a delimiter, unlike a line of prose.
_BARE_HEADER = re.compile(r'("?[\w.-]{0,40}"?[\t,;])+"?[\w.-]{1,40}"?\n')
_TAB_SEPARATED_HEADER = re.compile(r"((?:[A-Za-z][\w.-]{0,40})?\t)+[A-Za-z][\w.-]{0,40}\n")


def starts_with_header(text: str, file: DataFile) -> bool:
    """Whether a file with an unknown suffix starts with a row that names a known column."""
    header = _BARE_HEADER.match(text)
    names = {name.casefold() for name in _split_line(header[0], ",")} if header else set()
    return bool(names & file.header_names - {"id"})


def has_tab_separated_header(file: DataFile) -> bool:
    """Whether the first line names any columns, and the second has as many."""
    header, row = [*itertools.islice(_read_lines(file), 2), ""][:2]
    return bool(_TAB_SEPARATED_HEADER.fullmatch(header)) and header.count("\t") == row.count("\t")


def read_csv(file: DataFile) -> Iterator[Record]:
    return _to_records(_read_csv_rows(file))


def read_excel(file: DataFile) -> Iterator[Record]:
    """The workbook must have one visible sheet with data. Cells are read as a CSV export's."""
    import openpyxl

    def read_rows(sheet: Any) -> Iterator[_Row]:
        sheet.reset_dimensions()  # Some programs store incorrect dimensions.
        for position, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = ["" if value is None else str(value) for value in values]
            if any(map(str.strip, cells)):
                yield cells, f"{file}:{position}"

    with file.open() as stream:
        try:
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            visible = (sheet for sheet in workbook if sheet.sheet_state == "visible")
            sheets = {sheet.title: rows for sheet in visible if (rows := list(read_rows(sheet)))}
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise UserError(f"{file}: is not a readable Excel workbook: {error}") from None
    if len(sheets) > 1:
        raise UserError(
            f"{file}: has data in the sheets {list(sheets)}. Save each sheet as a separate file"
        )
    for rows in sheets.values():
        rows = rows[_find_header([cells for cells, _ in rows[:_MAX_TITLE_ROWS]], file) :]
        padding = [""] * len(rows[0][0])
        yield from _to_records(
            (cells + padding[len(cells) :], location) for cells, location in rows
        )


def read_parquet(file: DataFile) -> Iterator[Record]:
    import pyarrow.parquet

    return _read_batches(
        file, "Parquet", lambda x: pyarrow.parquet.ParquetFile(x).iter_batches(_ARROW_BATCH_ROWS)
    )


def read_arrow(file: DataFile) -> Iterator[Record]:
    """The IPC stream format, as the datasets library saves it, or the IPC file format (Feather)."""
    import pyarrow.ipc

    def open_batches(stream: BinaryIO) -> Iterable[Any]:
        is_file_format = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if not is_file_format:
            return pyarrow.ipc.open_stream(stream)
        reader = pyarrow.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))

    return _read_batches(file, "Arrow", open_batches)


def _read_batches(
    file: DataFile, format_name: str, open_batches: Callable[[BinaryIO], Iterable[Any]]
) -> Iterator[Record]:
    import pyarrow

    row_numbers = itertools.count(1)
    with file.open() as stream:
        try:
            for batch in open_batches(stream):
                _require_unique_columns(batch.schema.names, str(file))
                for start in range(0, len(batch), _ARROW_BATCH_ROWS):
                    for fields in batch.slice(start, _ARROW_BATCH_ROWS).to_pylist():
                        yield Record(fields, f"{file}:row {next(row_numbers)}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{file}: is not a readable {format_name} file: {error}") from None


def _to_records(rows: Iterator[_Row]) -> Iterator[Record]:
    """The first row is the header."""
    header, location = next(rows, ([], ""))
    names = [name.strip() or f"column {position}" for position, name in enumerate(header, 1)]
    _require_unique_columns(names, location)
    min_cell_count = max((n for n, name in enumerate(header, 1) if name.strip()), default=0)
    for cells, location in rows:
        if len(cells) < min_cell_count or any(cells[len(names) :]):
            raise UserError(
                f"{location}: has {len(cells)} cells, but the header has {len(names)}. "
                "A header row must name the columns, and a cell that holds the delimiter must "
                "be quoted"
            )
        if cells == header:
            raise UserError(f"{location}: repeats the header; remove this row")
        yield Record(dict(zip(names, cells, strict=False)), location, is_text_only=True)


def _require_unique_columns(names: list[str], location: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{location}: {count} columns are named {name!r}")


def _find_header(rows: list[list[str]], file: DataFile) -> int | None:
    """The index of the first row that names a known column. A lone cell may be a title."""
    names = [{cell.strip().casefold() for cell in cells} - {""} for cells in rows]
    indices = [index for index, cells in enumerate(names) if cells & file.header_names]
    return min(indices, key=lambda index: len(names[index]) < 2, default=None)


def _split_line(line: str, default_delimiter: str) -> list[str]:
    delimiter = _detect_delimiter(line, default_delimiter)
    return next(
        csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True), []
    )


def _detect_delimiter(header: str, default: str) -> str:
    """Spreadsheets use semicolons where the comma is the decimal mark, whatever the suffix."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return "\t" if "\t" in unquoted else max(default + ",;", key=unquoted.count)


def _read_csv_rows(file: DataFile) -> Iterator[_Row]:
    """Yields the rows that are not blank, from the header on."""
    leading_lines = list(itertools.islice(_read_lines(file), _MAX_TITLE_ROWS))
    hint = _EXCEL_DELIMITER_HINT.fullmatch(leading_lines[0])
    default = "\t" if file.suffix == ".tsv" else ","
    rows = [line.split(hint[1]) if hint else _split_line(line, default) for line in leading_lines]
    if (start := _find_header(rows, file)) is None:
        start = next((n for n, x in enumerate(leading_lines) if n >= bool(hint) and x.strip()), 0)
    delimiter = hint[1] if hint else _detect_delimiter(leading_lines[start], default)
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    is_unquoted = delimiter == "\t" and _has_literal_quotes(file, start)
    reader = csv.reader(
        itertools.islice(_read_lines(file), start, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in leading_lines[start],
        strict=True,
    )
    location = f"{file}:{start + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells, location
            location = f"{file}:{start + 1 + reader.line_num}"
    except csv.Error as error:
        raise UserError(
            f"{location}: broken row: {error}. A cell that starts with a quote must end with one, "
            "and quotes inside it must be doubled"
        ) from None


def _has_literal_quotes(file: DataFile, header_index: int) -> bool:
    """Whether each line of a TSV is one row, with quotes that no CSV writer would produce."""

    def read_cells() -> Iterator[list[str]]:
        lines = itertools.islice(_read_lines(file), header_index, None)
        return (line.rstrip("\n").split("\t") for line in lines if line.strip())

    column_count, has_stray_quote = len(next(read_cells(), [])), False
    for cells in read_cells():
        if len(cells) != column_count:
            return False
        has_stray_quote |= any('"' in x and not _QUOTED_CELL.fullmatch(x) for x in cells)
    if has_stray_quote and column_count == 1:  # Lines may then be parts of one quoted cell.
        try:
            Counter(map(len, csv.reader(_read_lines(file), delimiter="\t", strict=True)))
        except csv.Error:
            return True
    return has_stray_quote and column_count > 1


def _read_lines(file: DataFile) -> Iterator[str]:
    """Splits at "\\n" alone: `str.splitlines` would also split at U+2028."""
    pending: list[str] = []
    line_number = 1
    for block in file.read_blocks():
        *line_ends, remainder = block.split("\n")
        for line_end in line_ends:
            yield "".join([*pending, line_end, "\n"])
            pending.clear()
        line_number += len(line_ends)
        pending.append(remainder)
        check_size(sum(map(len, pending)), f"{file}:{line_number}")
    yield "".join(pending)
