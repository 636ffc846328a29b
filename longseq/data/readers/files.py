"""Expands paths into data files, extracts archives, and reads decompressed bytes or text."""

import contextlib
import dataclasses
import functools
import glob
import io
import logging
import lzma
import os
import re
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import chardet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from longseq import storage
from longseq.data.cache import get_cached_directory
from longseq.errors import UserError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, ZstdError

_ARCHIVE_NAME = re.compile(r"(?i).*\.(zip|tgz|tar(\.\w+)?)")


@contextlib.contextmanager
def open_decompressed(
    path: Path, on_open: Callable[[BinaryIO], None] | None = None
) -> Iterator[BinaryIO]:
    with path.open("rb") as compressed:
        if on_open:
            on_open(compressed)
        codec = infer_compression(path.name.lower().replace(".tgz", ".gz"))
        with compr[codec](compressed, mode="rb") as stream:
            yield stream


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(path.name))


def extract_archive(path: Path) -> Path:
    """Returns the cached extraction directory. Rejects members that resolve outside it."""

    def require_free_space(byte_count: int, directory: Path) -> None:
        if byte_count > shutil.disk_usage(directory).free:
            raise UserError(f"{path}: extracts to more than the free space in {directory.parent}")

    def filter_member(member: tarfile.TarInfo, directory: str) -> tarfile.TarInfo:
        require_free_space(member.size, Path(directory).parent)
        if member.name == path.name:  # pandas stores a.csv in a.csv.tar.gz under the latter name.
            member = member.replace(name=path.name.rpartition(".tar")[0] or path.stem)
        return tarfile.data_filter(member, directory)

    def extract_members(directory: Path) -> None:
        (members := directory / "members").mkdir()
        try:
            if path.suffix.lower() == ".zip":
                with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
                    require_free_space(sum(x.file_size for x in archive.infolist()), directory)
                    archive.extractall(members)
            else:
                with open_decompressed(path) as raw, tarfile.open(fileobj=raw, mode="r|") as tar:
                    tar.extractall(members, filter=filter_member)
        except (*READ_ERRORS, tarfile.TarError, zipfile.BadZipFile, RuntimeError) as error:
            raise UserError(f"{path}: cannot be extracted: {error}") from None

    return (
        get_cached_directory(
            "archives", storage.get_file_version(path), extract_members, upload=False
        )
        / "members"
    )


BLOCK_CHARACTERS = 2**20

# What Excel, Notepad and PowerShell write. JSON is Unicode by definition.
_UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16"]
_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1257), 874, 932, 949, 950)] + ["gb18030"]
JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_DETECTED_BYTES = 2**20
# Under "surrogateescape", each undecodable byte becomes one of these surrogates.
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")

# Files that libraries and operating systems put beside data.
_METADATA_NAME = re.compile(
    r"(?i)(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json|cache-\w+\.arrow"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|~\$.*"
)
_RUN_OUTPUTS = (
    *("config.json", "inputs.json", "metrics.jsonl", "tensorboard", "checkpoints", "model"),
    *("trackers.json", "wandb"),
)

_log = logging.getLogger(__name__)


class ReadProgress:
    """The position in a list of files that are read in order. Each file has the same weight."""

    def __init__(self) -> None:
        self.get_fraction: Callable[[], float] = lambda: 0

    def track_stream(self, file_index: int, file_count: int, stream: BinaryIO) -> None:
        size = max(stream.seek(0, os.SEEK_END), 1)
        stream.seek(0)
        self.get_fraction = lambda: (
            (file_index + (1 if stream.closed else stream.tell() / size)) / file_count
        )


@dataclasses.dataclass(frozen=True)
class DataFile:
    """A possibly compressed file. `str()` gives the name to use in messages.

    Attributes:
      encoding: of its text, or None to detect it.
      display_name: replaces `path` in messages, for a file that was extracted from an archive.
      header_names: lowercase column names that identify the header row of a table.
      on_open: receives the compressed stream whenever the file is opened.
    """

    path: Path
    encoding: str | None = None
    display_name: str | None = None
    header_names: frozenset[str] = frozenset()
    on_open: Callable[[BinaryIO], None] | None = None

    def __str__(self) -> str:
        return self.display_name or str(self.path)

    @property
    def suffix(self) -> str:
        """The suffix of the format: ".csv" for "Data.CSV.gz"."""
        name = Path(self.path.name.lower())
        return Path(name.stem).suffix if infer_compression(name.name) else name.suffix

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with open_decompressed(self.path, self.on_open) as stream:
                yield stream
        except READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"{self}: cannot be read: {cause}") from None

    @functools.cached_property
    def _text_encoding(self) -> str:
        if self.encoding:
            return self.encoding
        with self.open() as stream:
            head = stream.read(_DETECTED_BYTES)
        # One corrupt byte in UTF-8 must be reported, not turn the whole file into a code page.
        text = head.decode(errors="replace")
        non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
        may_be_legacy = (
            self.suffix not in JSON_SUFFIXES and 2 * text.count("\ufffd") > non_ascii_count
        )
        candidates = _UNICODE_ENCODINGS + _CODE_PAGES * may_be_legacy
        options: dict[str, Any] = {"include_encodings": candidates, "no_match_encoding": None}
        name = chardet.detect(head, max_bytes=_DETECTED_BYTES, **options)["encoding"]
        return "utf-8" if name in (None, "ascii") else str(name).lower()

    def read_blocks(self) -> Iterator[str]:
        """Yields the text in bounded blocks, with "\\n" line ends and no byte-order mark."""
        encoding, line_number = self._text_encoding, 1
        if not self.encoding and not encoding.startswith("utf"):
            _log_once(f"Reading {self} as {encoding}. data.encoding or --encoding overrides that")
        advice = "Set data.encoding or --encoding, or exclude the file if it is not data"
        with self.open() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as stream:
            try:
                block = stream.read(BLOCK_CHARACTERS + 1).removeprefix("\ufeff")
                while block:
                    match = _INVALID_CHARACTER.search(block)
                    line_number += block.count("\n", 0, match.start() if match else None)
                    if match:
                        cause = (
                            f"is not {encoding.upper()} text (byte 0x{ord(match[0]) & 0xFF:02x})"
                        )
                        raise UserError(f"{self}:{line_number}: {cause}. {advice}")
                    yield block
                    block = stream.read(BLOCK_CHARACTERS)
            except UnicodeError as error:
                raise UserError(f"{self}: is not {encoding} text: {error}. {advice}") from None


@functools.lru_cache
def _log_once(message: str) -> None:
    _log.info("%s", message)


def _is_run_directory(directory: Path) -> bool:
    if not (directory / "inputs.json").is_file():
        return False
    with (directory / "inputs.json").open("rb") as stream:
        return b'"digests"' in stream.read(100)


def _is_metadata(file: Path) -> bool:
    if file.name == "state.json":
        return (file.parent / "dataset_info.json").is_file()
    return bool(_METADATA_NAME.fullmatch(file.name))


def find_files(path: str) -> list[Path]:
    """The sorted files of a file, directory or glob, without metadata files and runs' outputs."""
    matches, files = _expand_remote(path) if storage.is_remote(path) else _expand_local(path)
    if files != [storage.resolve_path(path)]:
        is_run = functools.cache(_is_run_directory)
        files = [
            file
            for file in files
            if not any(x.name in _RUN_OUTPUTS and is_run(x.parent) for x in (file, *file.parents))
        ]
        if metadata := {file for file in files if file not in matches and _is_metadata(file)}:
            _log_once(f"Skipping {len(metadata)} files that are not data, first {min(metadata)}")
            files = [file for file in files if file not in metadata]
    if splits := next((file for file in files if file.name == "dataset_dict.json"), None):
        raise UserError(
            f"{splits.parent}: holds several splits. Name one, such as {splits.parent / 'train'}"
        )
    if not files:
        raise UserError(f"{path}: holds no files")
    return sorted(set(files))


def find_data_files(path: str) -> Iterator[DataFile]:
    """As `find_files`, with each archive replaced by its members."""
    for file in find_files(path):
        if not is_archive(file):
            yield DataFile(file)
            continue
        directory = extract_archive(file)
        try:
            members = find_files(str(directory))
        except UserError as error:
            raise UserError(str(error).replace(str(directory), str(file))) from None
        yield from (DataFile(x, display_name=f"{file}/{x.relative_to(directory)}") for x in members)


def _expand_remote(path: str) -> tuple[set[Path], list[Path]]:
    files = storage.list_remote_files(path)
    return set(files) if glob.has_magic(path) else set(), files


def _expand_local(path: str) -> tuple[set[Path], list[Path]]:
    """Returns what the pattern itself matches, and all files at or below those paths."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 (Path would turn "" into ".")
    is_literal = os.path.lexists(expanded)
    matches = [expanded] if is_literal else glob.glob(expanded, recursive=True)  # noqa: PTH207
    if not matches:
        raise UserError(f"{path or repr(path)}: no such file or directory")
    try:
        return set(map(Path, matches)), [
            x for match in matches for x in _walk_files(Path(match), ())
        ]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from None


def _walk_files(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path}: is a pipe, a device or a broken link, not a regular file")
    elif (resolved := path.resolve()) not in ancestors:
        for child in path.iterdir():
            if not child.name.startswith((".", "__MACOSX")):
                yield from _walk_files(child, (*ancestors, resolved))
