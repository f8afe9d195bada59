"""Long texts give the same tokens in pieces, and templates, stops and images take bounded work."""

import json
import random
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from corral.domain.errors import InvalidRequest
from corral.domain.workers import ServedModel
from corral.gateway.apis import tokenize
from corral.gateway.apis.chat import ChatApi
from corral.gateway.apis.completions import CompletionsApi
from corral.gateway.generation.preprocess import preprocess
from corral.gateway.generation.prompts import Preprocessor
from corral.multimodal.base import BadImage
from corral.multimodal.decoding import decode
from corral.prompts import bundle, long_texts, template
from corral.prompts.stops import StopMatcher
from corral.prompts.template import ChatTemplate, TooLong
from corral.prompts.tokenizer import Tokenizer, TooManyTokens
from tests.prompts.vision import noise, saved

PROSE = Path(json.decoder.__file__).read_text()
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ALPHABETS = ("0123456789", "東京大学。", "abcde", " \n", " ", "a", "😀 x", ["<s>", "\n"])


def mixed_text(chance, lengths=(5, 300, 4000)):
    runs = ["".join(chance.choices(chance.choice(ALPHABETS), k=chance.choice(lengths))) for _ in range(10)]
    return "".join(run + PROSE[chance.randrange(9000) :][: chance.choice(lengths)] for run in runs)


def trained(kind):
    options = {"vocab_size": 600, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    backend, trainer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
    if kind == "byte-level":
        split = pre_tokenizers.Split(Regex(WORDS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "one word":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend, trainer = (
            tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>")),
            trainers.WordPieceTrainer(**options),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.train_from_iterator([mixed_text(random.Random(seed), (5, 300)) for seed in range(20)], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 1)])
    return backend


@pytest.mark.parametrize("kind", ["byte-level", "one word", "word pieces"])
def test_pieces_give_the_tokens_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(long_texts, "_PIECE_CHARACTERS", 5000)
    backend = trained(kind)
    for seed in range(6):
        text, special = mixed_text(random.Random(seed)), seed % 2 == 0
        whole = backend.encode(text, add_special_tokens=special).ids
        with monkeypatch.context() as counting:
            counting.setattr(long_texts, "MAX_WHOLE_BYTES", 5000)
            assert not long_texts.has_more_tokens(backend, text, len(whole))
            assert long_texts.has_more_tokens(backend, text, len(whole) // 4)
        ids = long_texts.encode_in_windows(backend, text, add_special_tokens=special, within_words=seed < 3)
        assert ids.tolist() == whole


def test_a_text_is_tokenized_once_if_it_fits_and_only_in_part_if_it_is_far_past_the_context(monkeypatch):
    tokenizer = Tokenizer({"tokenizer.json": trained("byte-level").to_str().encode()})
    prose = (PROSE * 40)[:380_000]
    whole = tokenizer.encode(prose, add_special_tokens=False)
    monkeypatch.setattr(tokenizer, "_backend", backend := Mock(wraps=tokenizer._backend))

    def tokenized():
        return sum(len(call.args[0][0]) for call in backend.encode_batch_fast.call_args_list)

    assert tokenizer.encode(prose, add_special_tokens=False, max_tokens=len(whole)) == whole
    assert tokenized() < 1.05 * len(prose)
    backend.reset_mock()
    with pytest.raises(TooManyTokens):
        tokenizer.encode("1234567890" * 25_000, add_special_tokens=False, max_tokens=8192)
    assert tokenized() < 70_000


def test_a_run_that_cannot_be_split_is_tokenized_only_as_a_prompt():
    tokenizer, text = Tokenizer({"tokenizer.json": trained("word pieces").to_str().encode()}), "a" * 1_100_000
    assert tokenizer.encode(text, add_special_tokens=False, max_tokens=10) == [0]
    with pytest.raises(InvalidRequest) as raised:
        tokenizer.encode_unbounded(text, "prompt", add_special_tokens=False)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "prompt")


def test_the_limits_of_a_batch():
    tokenizer = Mock(size=20_000, **{"encode.return_value": [5] * 100_000, "decode.return_value": "a" * 9_000_000})
    preprocessor = Preprocessor(ServedModel("model", "model"), tokenizer)
    for fields, words in [
        ({"prompt": ["a"] * 43}, "4200000 tokens"),
        ({"prompt": [5], "n": 128, "logit_bias": dict.fromkeys(range(8193), 1)}, "1048576 entries"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            preprocess(CompletionsApi.decode(json.dumps(fields).encode())[0], preprocessor)
    with pytest.raises(InvalidRequest, match="16000000 characters"):
        tokenize._decode(preprocessor, [[5] * 40_000], True)


def test_a_templates_time_and_output(monkeypatch):
    monkeypatch.setattr(template, "_MAX_CPU_SECS", 0.1)
    squared = ChatTemplate("{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}", {})
    with pytest.raises(InvalidRequest, match=r"more than 0\.1 s"):
        squared.render([{}] * 20_000, {})
    monkeypatch.undo()
    deep = [0] * 1000
    for _ in range(100):
        deep = [deep]
    with pytest.raises(TooLong):
        ChatTemplate("{{ messages | tojson(indent=4) | length }}", {}).render(deep, {}, 100_000)


def test_a_slow_template_holds_up_no_other_chat(tiny_model, monkeypatch, in_background):
    files = bundle.from_folder(tiny_model)
    model, body = ServedModel("model", "model"), b'{"messages": [{"role": "user", "content": "a"}]}'
    slow, started, gate = Tokenizer(files), threading.Event(), threading.Event()
    monkeypatch.setattr(slow.template(), "render", lambda *_: started.set() or (gate.wait() and "a"))
    in_background(preprocess, ChatApi.decode(body)[0], Preprocessor(model, slow))
    try:
        assert started.wait(30)
        assert in_background(preprocess, ChatApi.decode(body)[0], Preprocessor(model, Tokenizer(files))).result(30)
    finally:
        gate.set()


def test_stops_that_nearly_match_are_not_searched_again_for_each_token():
    matcher = StopMatcher(["a" * 1000 + "b", *(f"a{number}".ljust(1024, "b") for number in range(63))])
    started = time.thread_time()
    assert "".join(matcher.push("a")[0] for _ in range(2000)) == "a" * 1000
    assert time.thread_time() - started < 4


def test_the_scans_of_a_jpeg():
    file = saved(noise(16, 16), "JPEG", progressive=True)
    assert decode(file, 1000).size == (16, 16)
    with pytest.raises(BadImage, match="500 scans"):
        decode(file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 500 + file[-2:], 1000)
