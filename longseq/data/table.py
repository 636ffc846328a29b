"""A columnar table in memory-mapped files, or in memory.

A column holds integers, 1-D arrays or records. Columns may differ in length.
"""

import dataclasses
import io
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

# An array is a column of integers. A list is a column of arrays, or of records.
Columns = Mapping[str, np.ndarray | list]
# The contents of a table's files, by file name.
Buffers = Mapping[str, Any]

_INTEGERS, _RECORDS, _RANGES = ".integers", ".records", ".ranges"
_ALLOWED_GLOBALS = {("array", "array"), ("array", "_array_reconstructor")}
# Mapped pages are released after this many bytes are read, which bounds the resident memory.
_MAX_RESIDENT_BYTES = 2**25
_READ_AHEAD_BYTES = 2**16

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class LazySequence(Sequence[T]):
    """Calls `get_item(index)` on each access."""

    size: int
    get_item: Callable[[int], T]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        indices = range(self.size)[index]
        if isinstance(indices, range):
            return list(map(self.get_item, indices))
        return self.get_item(indices)

    def __iter__(self) -> Iterator[T]:
        return map(self.get_item, range(self.size))


class _RecordUnpickler(pickle.Unpickler):
    """Loads only built-in values and this package's classes, so that a cache cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_data_class = module.startswith("longseq.data.") and name.isidentifier()
        if is_data_class or (module, name) in _ALLOWED_GLOBALS:
            value = super().find_class(module, name)
            if not is_data_class or (isinstance(value, type) and value.__module__ == module):
                return value
        raise pickle.UnpicklingError(f"a table cannot hold {module}.{name}")


def encode_columns(columns: Columns) -> Buffers:
    """Cells of a column that are the same object are stored once."""
    buffers = {}
    for name, cells in columns.items():
        if isinstance(cells, np.ndarray):
            buffers[name + _INTEGERS] = cells.astype(np.int64).tobytes()
        elif cells:
            has_arrays = isinstance(cells[0], np.ndarray)
            file_name = name + (f".{cells[0].dtype.name}" if has_arrays else _RECORDS)
            stream, ranges = io.BytesIO(), {}
            for key, cell in {id(cell): cell for cell in cells}.items():
                start = stream.tell()
                stream.write(cell.tobytes() if has_arrays else pickle.dumps(cell))
                ranges[key] = start, stream.tell()
            buffers[file_name] = stream.getvalue()
            cell_ranges = np.array([ranges[id(cell)] for cell in cells], np.int64)
            buffers[file_name + _RANGES] = cell_ranges.tobytes()
    return buffers


def append_buffers(directory: Path, buffers: Buffers) -> None:
    """Appends the rows in `buffers` to the table in `directory`."""
    for name in sorted(buffers, key=lambda name: not name.endswith(_RANGES)):
        data = buffers[name]
        if name.endswith(_RANGES) and (values := directory / name.removesuffix(_RANGES)).exists():
            data = np.frombuffer(data, np.int64) + values.stat().st_size
        with (directory / name).open("ab") as file:
            file.write(data)


class Table:
    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self._resident_bytes = buffers, 0

    @classmethod
    def open(cls, directory: Path) -> "Table":
        def map_file(path: Path) -> Any:
            with path.open("rb") as file:
                is_empty = not path.stat().st_size
                return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

        return cls({x.name: map_file(x) for x in directory.iterdir() if x.suffix != ".json"})

    def get_integers(self, name: str) -> np.ndarray:
        return np.frombuffer(self.buffers[name + _INTEGERS], np.int64)

    def get_arrays(self, name: str) -> Sequence[np.ndarray]:
        """Returns read-only views of a column of int32 arrays."""
        return self._get_cells(f"{name}.int32", lambda data: np.frombuffer(data, np.int32))

    def get_array_lengths(self, name: str) -> np.ndarray:
        return np.diff(self._get_ranges(f"{name}.int32"))[:, 0] // np.int32().itemsize

    def get_records(self, name: str) -> Sequence[Any]:
        return self._get_cells(name + _RECORDS, lambda x: _RecordUnpickler(io.BytesIO(x)).load())

    def _get_ranges(self, file_name: str) -> np.ndarray:
        return np.frombuffer(self.buffers.get(file_name + _RANGES, b""), np.int64).reshape(-1, 2)

    def _get_cells(self, file_name: str, decode: Callable[[memoryview], T]) -> Sequence[T]:
        ranges, values = self._get_ranges(file_name), memoryview(self.buffers.get(file_name, b""))
        previous_stop = 0

        def get_cell(index: int) -> T:
            nonlocal previous_stop
            start, stop = ranges[index].tolist()
            self._count_read_bytes(stop - start + _READ_AHEAD_BYTES * (start != previous_stop))
            previous_stop = stop
            return decode(values[start:stop])

        return LazySequence(len(ranges), get_cell)

    def _count_read_bytes(self, byte_count: int) -> None:
        self._resident_bytes += byte_count
        if self._resident_bytes > _MAX_RESIDENT_BYTES:
            self._resident_bytes = 0
            for buffer in self.buffers.values():
                if isinstance(buffer, mmap.mmap):
                    buffer.madvise(mmap.MADV_DONTNEED)
