import random

import pytest

from longseq.data.qa.question import find_mentions, find_nearest_span


@pytest.mark.parametrize(
    "context, aliases, expected",
    [
        (
            "NYC, or New York\nCity; nyc.",
            ["NYC", "New York City"],
            ["NYC", "New York\nCity", "nyc"],
        ),
        ("a party of art", ["art"], ["art"]),
        ("İİ İzmir", ["izmir"], ["İzmir"]),
        ("cafe\u0301 cafe", ["café"], ["cafe\u0301"]),
        ("cafe\u0301", ["cafe"], []),
        ("他在北京2008年", ["北京", "2008"], ["北京", "2008"]),
        ("C++ (1.5) 105", ["c++", "1.5", "", " "], ["C++", "1.5"]),
    ],
)
def test_find_mentions_matches_at_word_boundaries(context, aliases, expected):
    assert [context[start:end] for start, end in find_mentions(context, aliases)] == expected


def test_span_search_equals_exhaustive_search():
    rng = random.Random(0)
    for _ in range(1000):
        context = "".join(rng.choices("abA -", k=30)).replace("  ", " -")
        text = rng.choice(["a", "ab", "a a", "b-a", "aa"])
        spans = [(start, start + len(text)) for start in range(30)]
        padded = f" {context} "
        assert list(find_mentions(context, [text])) == [
            (a, b)
            for a, b in spans
            if context[a:b].lower() == text and not any(map(str.isalpha, padded[a] + padded[b + 1]))
        ]
        start = rng.randrange(40)
        if exact := [(a, b) for a, b in spans if context[a:b] == text]:
            assert find_nearest_span(context, text, start) == min(
                exact, key=lambda x: abs(x[0] - start)
            )
