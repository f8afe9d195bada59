import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.prompts import bundle
from corral.prompts.stops import StopMatcher
from corral.prompts.tokenizer import Tokenizer

seeded = settings(derandomize=True, max_examples=300, deadline=None)
few_letters = st.text("abc", max_size=4)


@pytest.fixture(scope="module")
def files(tiny_model):
    return bundle.from_folder(tiny_model)


def streamed(detokenizer, ids):
    return [detokenizer.push(token) for token in ids] + [detokenizer.flush()]


@seeded
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_character_is_split(files, text):
    tokenizer = Tokenizer(files)
    pieces = streamed(tokenizer.detokenizer(), tokenizer.encode(text, add_special_tokens=False))
    assert list(filter(None, pieces)) == list(text)


@seeded
@given(ids=st.lists(st.integers(0, 258), max_size=30))
def test_any_tokens_stream_to_what_they_decode_to(files, ids):
    whole = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).decode(ids)
    assert "".join(streamed(Tokenizer(files).detokenizer(), ids)) == whole


@seeded
@given(ids=st.lists(st.integers(97, 190), min_size=40, max_size=150))
def test_a_long_run_of_invalid_bytes_is_passed_on_as_it_comes(files, ids):
    whole = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).decode(ids)
    *pieces, rest = streamed(Tokenizer(files).detokenizer(), ids)
    assert "".join(pieces) + rest == whole and len(rest) < 40


def test_tokens_have_the_bytes_that_they_stand_for(files):
    tokenizer, text = Tokenizer(files), "a \x00\x7f\xad東<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special_tokens=False))) == text.encode()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁é": 0, "<0xE6>": 1}, unk_token="▁é"))
    assert list(map(Tokenizer({"tokenizer.json": words.to_str().encode()}).token_bytes, [0, 1])) == [
        " é".encode(),
        b"\xe6",
    ]


def test_a_completion_keeps_its_first_space_and_a_chat_answer_does_not():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁Hello": 0, "▁world": 1}, unk_token="▁Hello"))
    words.decoder = tokenizers.decoders.Metaspace()
    tokenizer = Tokenizer({"tokenizer.json": words.to_str().encode()})
    assert "".join(streamed(tokenizer.detokenizer([0]), [1, 1])) == " world world"
    assert "".join(streamed(tokenizer.detokenizer(), [1, 1])) == "world world"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(files):
    tokenizer = Tokenizer(files)
    prompt = tokenizer.encode("ab\ufffd", add_special_tokens=False)
    answer = tokenizer.encode("cd", add_special_tokens=False)
    assert "".join(streamed(tokenizer.detokenizer(prompt), answer)) == "cd"


def test_truncation_left_in_the_file_does_not_cut_prompts(files):
    truncating = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    truncating.enable_truncation(4)
    tokenizer = Tokenizer({"tokenizer.json": truncating.to_str().encode()})
    assert len(tokenizer.encode("0123456789", add_special_tokens=False)) == 10


@seeded
@given(pieces=st.lists(few_letters), stops=st.lists(few_letters, max_size=3))
def test_text_ends_before_the_first_stop_however_it_is_split(pieces, stops):
    matcher, passed, matched = StopMatcher(stops), "", None
    for piece in pieces:
        before, matched, _ = matcher.push(piece)
        passed += before
        if matched:
            break
    text = "".join(pieces)
    ends = (text[:end] for end in range(len(text) + 1))
    hits = ((start, max(found, key=len)) for start in ends if (found := [s for s in stops if s and start.endswith(s)]))
    start, stop = next(hits, (text, None))
    assert (passed + matcher.flush(), matched) == (start.removesuffix(stop or ""), stop)


def test_only_a_possible_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece)[0] for piece in ("an E", "N", "TRY")] == ["an ", "", "ENTRY"]
