"""A run stores the digest of its data and does not resume if it differs."""

import pytest

from tests.data.qa.samples import (
    HOTPOT,
    WIKIHOP,
    drop_fields,
    load_questions,
    make_nq_annotation,
    make_nq_record,
    make_squad_record,
)

SAMPLES = {
    "squad": [
        make_squad_record(["Paris", "Rome"], "a"),
        make_squad_record([], "b"),
        make_squad_record("é", "c", 'It\'s "é".'),
    ],
    "squad_unlabelled": [drop_fields(make_squad_record([]), "answers", "id")],
    "hotpotqa": [HOTPOT, HOTPOT | {"_id": "y", "answer": "yes"}],
    "natural_questions": [
        make_nq_record(
            make_nq_annotation((1, 6), [(2, 3), (4, 5), (3, 4)]),
            make_nq_annotation((6, 11), [(8, 9)]),
            id=1,
        ),
        make_nq_record(make_nq_annotation((1, 6), (), "YES"), id=2),
        make_nq_record(make_nq_annotation(), id=3),
        make_nq_record(make_nq_annotation(), id=4)
        | {"document_text": "<P> </P>", "long_answer_candidates": []},
    ],
    "wikihop": [WIKIHOP],
}
# Computed by release 23b3fad. Changing a value makes stored runs unresumable.
VERSION_1_DIGESTS = {
    "squad": "a479497bb4d805bdefe76880a9ded1468b659034dbeac58846eb48ab2eff50a7",
    "squad_unlabelled": "6271ca7f13f7e643b2fb4f4fdb09fb8bd0071ca8ae9cf77e5c3a4388af751cf2",
    "hotpotqa": "dae16b00081f8fbddb1423651f9e45c10223f99dd70d8d33bd3724776d7a64a7",
    "natural_questions": "80194d860aa5b31fd9b118579cd5cc446f5aad097e79f9e758caf0655fbefa0b",
    "wikihop": "03fef760187c915e21be002b2572fac1ba4f95b8bf841250803df59a74ff1738",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_digest_equals_version_1(tmp_path, name):
    assert load_questions(tmp_path, *SAMPLES[name]).digest == VERSION_1_DIGESTS[name]
