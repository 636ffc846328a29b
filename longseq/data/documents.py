"""Streams the documents of a pretraining corpus in chunks, so a document may exceed memory."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

from longseq.data.readers.files import DataFile
from longseq.data.records import DataSource, find_reader
from longseq.errors import UserError

Document = Iterator[str]
_LocatedText = tuple[str, Iterable[str]]

# BPE slows down on longer strings, and short chunks let one document be tokenized in parallel.
CHUNK_CHARACTERS = 2**13
MAX_CHUNK_CHARACTERS = 2**17

# No token crosses these boundaries: before a run of spaces, or between a newline and a letter.
_SPLIT_PATTERNS = re.compile(r"(?<=\S) "), re.compile(r"(?<=\n)[^\W\d_]")


def read_documents(source: DataSource) -> Iterator[Document]:
    """Yields one document per plain text file or record, skipping blank documents."""
    documents = _iterate_documents(_read_texts(source))
    if (first := next(documents, None)) is None:
        raise UserError(f"{source}: holds no text")
    yield first
    yield from documents


def read_text_chunks(source: DataSource) -> Iterator[str]:
    return itertools.chain.from_iterable(read_documents(source))


def read_document_chunks(source: DataSource) -> Iterator[tuple[bool, str]]:
    """Yields each chunk of `read_documents`, after whether it starts its document."""
    for document in _iterate_documents(_read_texts(source)):
        yield from ((index == 0, chunk) for index, chunk in enumerate(document))


def read_located_documents(source: DataSource) -> Iterator[tuple[str, Document]]:
    """Yields (location, document) pairs, including blank documents."""
    return ((location, split_chunks(blocks)) for location, blocks in _read_texts(source))


def _iterate_documents(texts: Iterable[_LocatedText]) -> Iterator[Document]:
    for _, blocks in texts:
        chunks = split_chunks(blocks)
        leading_chunks = []
        for chunk in chunks:
            leading_chunks.append(chunk)
            if not chunk.isspace():
                yield itertools.chain(leading_chunks, chunks)
                break


def _read_texts(source: DataSource) -> Iterator[_LocatedText]:
    field = source.get_field("text")
    if source.is_tfds:
        return ((record.location, [record.get_document(field)]) for record in source.read_records())
    return _read_file_texts(source.find_files(), field)


def _read_file_texts(files: list[DataFile], field: str) -> Iterator[_LocatedText]:
    for file in files:
        if reader := find_reader(file):
            yield from ((record.location, [record.get_document(field)]) for record in reader(file))
        else:
            yield str(file), file.read_blocks()


def split_chunks(blocks: Iterable[str]) -> Iterator[str]:
    """Chunk boundaries depend only on the text, so every file format gives the same tokens."""
    text, start = "", 0
    for block in blocks:
        text, start = unicodedata.normalize("NFC", text[start:] + block), 0
        # The margin avoids a split before a combining mark that is still in the next block.
        while len(text) - start > 2 * MAX_CHUNK_CHARACTERS:
            yield text[start : (start := _find_chunk_end(text, start))]
    text = text.rstrip()  # Editors differ on whether a file ends in a line break.
    while start < len(text):
        yield text[start : (start := _find_chunk_end(text, start))]


def _find_chunk_end(text: str, start: int) -> int:
    for pattern in _SPLIT_PATTERNS:
        if match := pattern.search(text, start + CHUNK_CHARACTERS, start + MAX_CHUNK_CHARACTERS):
            return match.start()
    return start + MAX_CHUNK_CHARACTERS
