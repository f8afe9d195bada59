import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.errors import InvalidRequest
from corral.fleetfile.url_sets import TooManyUrls, expand


@pytest.mark.parametrize(
    ("pattern", "urls"),
    [
        ("gpu:1", ["gpu:1"]),
        ("gpu{9..11}", ["gpu9", "gpu10", "gpu11"]),
        ("gpu{08..10}", ["gpu08", "gpu09", "gpu10"]),
        ("gpu{0..1}", ["gpu0", "gpu1"]),
        (" {a, b}:{ 1 .. 2 } ", ["a:1", "a:2", "b:1", "b:2"]),
    ],
)
def test_sets_expand_in_order(pattern, urls):
    assert expand(pattern, 10) == urls


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("gpu{1..4", "pairs"),
        ("gpu{a,{b,c}}", "nested"),
        ("gpu{4..1}", "backwards"),
        ("gpu{1-4}", "neither"),
        ("gpu{a..c}", "neither"),
        ("gpu{1..3,7}", "neither"),
        ("gpu{a,}", "neither"),
    ],
)
def test_a_malformed_set_is_explained(pattern, cause):
    with pytest.raises(InvalidRequest, match=cause):
        expand(pattern, 10)


def test_a_huge_set_is_counted_not_made():
    with pytest.raises(TooManyUrls):
        expand("{1..999999999}" * 50, 20_000)


@settings(derandomize=True, max_examples=1000)
@given(
    st.lists(st.sampled_from(["{", "}", "..", ",", "1", "07", "a", " ", "{1..3}", "{a,b}"]), max_size=8).map("".join)
)
def test_any_pattern_is_refused_or_gives_urls_without_braces(pattern):
    try:
        urls = expand(pattern, 100)
    except (InvalidRequest, TooManyUrls):
        return
    assert 1 <= len(urls) <= 100
    assert not any(brace in url for url in urls for brace in "{}")


def _range(first, count, width):
    numbers = [f"{number:0{width}}" for number in range(first, first + count)]
    return f"{{{numbers[0]}..{numbers[-1]}}}", numbers


_WORD = st.text("ab1-", min_size=1, max_size=3)
_PIECES = st.one_of(
    st.text("a1:/.,%", max_size=3).map(lambda text: (text, [text])),
    st.lists(_WORD, min_size=2, max_size=3).map(lambda words: (f"{{{', '.join(words)}}}", words)),
    st.builds(_range, st.integers(0, 101), st.integers(1, 4), st.integers(1, 4)),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(_PIECES, max_size=4))
def test_a_set_is_every_combination_in_order_and_is_counted_exactly(pieces):
    pattern, urls = "".join(written for written, _ in pieces), [""]
    for _, choices in pieces:
        urls = [url + choice for url in urls for choice in choices]
    assert expand(pattern, len(urls)) == urls
    with pytest.raises(TooManyUrls):
        expand(pattern, len(urls) - 1)


def test_a_set_may_be_written_in_100_000_characters():
    with pytest.raises(InvalidRequest, match="set is longer than 100000"):
        expand("{" + "a," * 50_000 + "a}", 100_000)
