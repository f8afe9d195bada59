import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.address import parse_address
from corral.domain.errors import InvalidRequest


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("http://gpu1:8000/", "http://gpu1:8000"),
        ("  HTTP://GPU1:8000 ", "http://gpu1:8000"),
        ("http://gpu1", "http://gpu1:80"),
        ("https://gpu1/v1/", "https://gpu1:443"),
        ("http://gpu1:8000/Team/A/v1", "http://gpu1:8000/Team/A"),
        ("grpcs://my_worker.svc.cluster.local:9000", "grpcs://my_worker.svc.cluster.local:9000"),
        ("grpc://[0:0:0:0:0:0:0:1]:9000", "grpc://[::1]:9000"),
        ("gpu1:8000", "gpu1:8000"),
        ("[::1]:8000", "[::1]:8000"),
        ("http://bücher.example:80", "http://xn--bcher-kva.example:80"),
    ],
)
def test_a_url_gets_one_spelling(written, normal):
    assert parse_address(written).url == normal


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "no host"),
        ("http://", "no host"),
        ("gpu1", "needs a scheme or a port"),
        ("ipc:///run/engine", "'ipc' is not supported"),
        ("htp://gpu1:8000", "'htp' is not supported"),
        ("http://gpu1:99999", "from 1 to 65535"),
        ("http://gpu1:0", "from 1 to 65535"),
        ("http://gpu1:port", "from 1 to 65535"),
        ("http://gpu 1:8000", "space"),
        ("http://gpu{1..4}:8000", "not a host name"),
        ("http://300.1.1.1:8000", "IPv4"),
        ("http://gpu1:8000?a=b", "query"),
        ("grpc://gpu1:9000/path", "no path"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause(url, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_address(url)


@pytest.mark.parametrize("url", ["http://user:hunter2@gpu1:8000", "http://gpu1:8000?key=hunter2"])
def test_a_secret_in_a_url_is_not_echoed(url):
    with pytest.raises(InvalidRequest) as refusal:
        parse_address(url)
    assert "hunter2" not in refusal.value.message


_PIECES = [
    "http://",
    "grpc://",
    "a",
    "B",
    "1",
    ".",
    ":",
    ":80",
    "/",
    "/v1",
    "[::1]",
    "[",
    "%",
    "é",
    "@",
    "//",
]


@settings(derandomize=True, max_examples=1000)
@given(st.lists(st.sampled_from(_PIECES), max_size=8).map("".join))
def test_any_text_is_refused_or_has_a_spelling_that_reads_back_the_same(text):
    try:
        address = parse_address(text)
    except InvalidRequest:
        return
    assert parse_address(address.url) == address
