"""Unlabelled texts: prompts to continue, or documents to embed."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from longseq.data.dataset import TokenizedDataset, compute_row_digest, find_id_error
from longseq.data.record import read_record_id, resolve_ids
from longseq.data.records import DataSource
from longseq.data.table import Columns
from longseq.data.tokenizers.base import Tokenizer


class Text(NamedTuple):
    id: str
    text: str
    location: str


class Prompts(TokenizedDataset):
    """A field keeps its trailing whitespace. A text file loses the line break that ends it."""

    @classmethod
    def read_rows(cls, source: DataSource) -> Iterator[Text]:
        id_field = source.get_field("id")
        for number, record in source.enumerate_records():
            if number == "1" and "id" in source.renamed_fields:
                record.get_value(id_field)  # Raises, and lists the fields.
            text = record.get_document(source.get_field("text"))
            text = text.removesuffix("\n" * record.is_whole_file)
            yield Text(read_record_id(record, id_field, number), text, record.location)

    @classmethod
    def list_texts(cls, row: Text) -> tuple[str, ...]:
        return (row.text,)

    @classmethod
    def encode_rows(cls, rows: list[Text], tokenizer: Tokenizer) -> Columns:
        ids, texts, locations = map(list, zip(*rows, strict=True))
        return {"raw_id": ids, "tokens": tokenizer.encode(texts), "location": locations}

    def summarize(self, source: DataSource) -> tuple[dict[str, Any], Columns]:
        ids = resolve_ids(self.table.get_records("raw_id"))
        digest = compute_row_digest(zip(ids, map(bytes, self.token_ids), strict=True))
        return {"digest": digest, "id_error": find_id_error(ids, self.locations)}, {"id": ids}

    @functools.cached_property
    def locations(self) -> Sequence[str]:
        return self.table.get_records("location")


class StrippedTexts(Prompts):
    """Texts without leading and trailing whitespace."""

    @classmethod
    def encode_rows(cls, rows: list[Text], tokenizer: Tokenizer) -> Columns:
        return super().encode_rows([x._replace(text=x.text.strip()) for x in rows], tokenizer)
