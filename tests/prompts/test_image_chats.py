"""Conversations with images, and requests that are refused."""

import base64
import json
import struct
import zlib
from pathlib import Path
from urllib.parse import quote

import msgspec
import pytest
from PIL import Image

from corral.domain.engine_errors import Unsupported
from corral.domain.errors import InvalidRequest
from corral.gateway.apis.messages.request import MessagesRequest, to_chat
from corral.gateway.request import may_have_images
from corral.prompts import bundle
from tests.prompts.vision import QWEN_TEMPLATE, data_url, noise, part, qwen_files, saved, tiled_files, user

FILE = saved(noise(20, 11))
IMAGE = part(FILE)
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}|{% endfor %}"
)
TEXT_ONLY = "{% for m in messages %}{{ m.role + ': ' + m.content }}|{% endfor %}"
CALLS = [{"id": name, "function": {"name": "look", "arguments": '{"at": "sky"}'}} for name in "ab"]


def answer(call, *parts):
    return user(*parts) | {"role": "tool", "tool_call_id": call}


async def refusal(call, kind=InvalidRequest):
    with pytest.raises(kind) as raised:
        await call
    assert raised.value.status == 400
    return raised.value


async def test_a_template_that_reads_only_parts_gets_text_as_parts_too(new_reader):
    reader = new_reader(tiled_files(PARTS_ONLY))
    hello, begun = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}
    assert await reader.text({"role": "system", "content": ""}, hello) == "system: |user: Hi|"
    assert await reader.text(user("a", "b", IMAGE, "c")) == "user: a\nb<image>c|"
    assert await reader.text(hello, begun, continue_final_message=True) == "user: Hi|assistant: Well"
    assert await reader.text(user(IMAGE, "So"), continue_final_message=True) == "user:<image>So"


@pytest.mark.parametrize("template", [PARTS_ONLY, TEXT_ONLY])
async def test_tools_and_their_images_are_shown_by_a_template_that_knows_no_tools(new_reader, template):
    messages = [user(IMAGE, "Q"), {"role": "assistant", "tool_calls": CALLS}, answer("a", "hot"), answer("b", IMAGE)]
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    text = await new_reader(tiled_files(template)).text(*messages, tools=tools)
    assert text.startswith('system: You can call these tools:\n{"name": "forecast"')
    assert "<image>Q|assistant: <tool_call>" in text
    assert text.endswith("user: <tool_response>\nhot\n</tool_response>\n\n<tool_response>\n<image>\n</tool_response>|")


async def test_images_take_the_processors_template_and_text_the_tokenizers(new_reader):
    templates = {"tokenizer_config.json": TEXT_ONLY, "chat_template.json": QWEN_TEMPLATE}
    files = qwen_files() | {name: json.dumps({"chat_template": text}).encode() for name, text in templates.items()}
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    assert await new_reader(files).text(user("Q")) == "user: Q|"
    assert await new_reader(files).text(user(IMAGE)) == f"<|im_start|>user: {image}<|im_end|>"
    assert await new_reader(bundle.with_template(files, TEXT_ONLY)).text(user(IMAGE)) == f"user: {image}|"


async def test_an_image_never_takes_the_place_of_text_or_of_another_image(new_reader):
    reader = new_reader()
    assert (await refusal(reader.prompt(user(IMAGE), user("see <image>")))).param == "messages[1]"
    tools = [{"type": "function", "function": {"name": "f", "description": "<image>"}}]
    assert (await refusal(reader.prompt(user(IMAGE), tools=tools))).param == "tools"
    assert (await reader.prompt(user("an <image> tag, and no image"))).images == ()

    reader = new_reader(tiled_files(PARTS_ONLY.replace("in messages", "in messages if m.name != 'skipped'")))
    left_out = user(IMAGE) | {"name": "skipped"}
    assert "leaves images out" in (await refusal(reader.prompt(left_out, user(IMAGE)))).message
    assert "contains <image>" in (await refusal(reader.prompt(left_out, user("<image>")))).message

    one_call = PARTS_ONLY.replace("|", "{{ m.tool_calls[0].function.arguments if m.tool_calls }}|")
    reader, asked = new_reader(tiled_files(one_call)), [user("Q"), {"role": "assistant", "tool_calls": CALLS}]
    assert len((await reader.prompt(*asked, answer("a", IMAGE), answer("b", IMAGE))).images) == 2
    assert "order" in (await refusal(reader.prompt(*asked, answer("b", IMAGE), answer("a", IMAGE)))).message


async def test_data_urls_as_people_write_them(new_reader):
    reader, file = new_reader(), FILE + b"\0" * ((1 - len(FILE)) % 3)
    text = base64.b64encode(file).decode()
    assert {"+", "/", "="} <= set(text)
    for url in [
        f"DATA:IMAGE/JPG;charset=utf-8;BASE64,{text}",
        f" data:;base64, {text.rstrip('=')}\n",
        f"data:application/octet-stream;base64,{base64.encodebytes(file).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png,{quote(file)}",
    ]:
        assert (await reader.image(url)).file == file
    prompt = await reader.prompt(user({"type": "image_url", "image_url": data_url(file)}))
    assert prompt.images[0].file == file


def png_that_claims(width, height):
    """Its pixels are missing, so only a check before decoding can speak of its size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:60]


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (part(b""), "invalid_image", "not a PNG"),
        (part(b"<svg/>"), "invalid_image", "not a PNG"),
        (part(saved(noise(4, 4), "EPS")), "invalid_image", "not a PNG"),
        (part(FILE[:300]), "invalid_image", "corrupt"),
        (part(saved(noise(60, 60), "JPEG")[:900]), "invalid_image", "corrupt"),
        (part("data:image/png;base64,é?!"), "invalid_image", "base64"),
        (part("data:image/png"), "invalid_image", "data URL"),
        (part("file:///picture.png"), "invalid_image", "http(s)"),
        (part(base64.b64encode(FILE).decode()), "invalid_image", "data URL"),
        (part(FILE + b"\0" * 5000), "image_too_large", "5000 bytes"),
        (part(FILE + b"\0" * 50_000), "image_too_large", "5000 bytes"),
        (part(png_that_claims(1001, 1000)), "image_too_large", "1001x1000"),
        (part(png_that_claims(1, 70_000)), "image_too_large", "a side"),
        (part(png_that_claims(60_000, 60_000)), "image_too_large", "too many pixels"),
        (part(saved(noise(201, 1))), "invalid_image", "ratio"),
        (part(FILE, detail="best"), "bad_request", "auto, low or high"),
        ({"type": "image_url"}, "bad_request", "must look like"),
        ({"type": "image_url", "image_url": {"url": 5}}, "bad_request", "must look like"),
    ],
)
async def test_a_bad_image_is_refused_by_its_place_and_cause(new_reader, bad, code, words):
    reader = new_reader(qwen_files(), max_image_bytes=5000, max_image_pixels=1_000_000)
    error = await refusal(reader.prompt(user("Hi"), user(IMAGE, "and", bad)))
    assert (error.code, error.param) == (code, "messages[1].content[2]")
    assert words in error.message
    assert error.param in error.message


async def test_too_many_images(new_reader):
    reader = new_reader(max_images=2)
    assert len((await reader.prompt(user(IMAGE, IMAGE))).images) == 2
    error = await refusal(reader.prompt(user(IMAGE, IMAGE), user(IMAGE)))
    assert (error.code, error.param) == ("too_many_images", "messages[1].content[0]")


async def test_images_count_against_the_context(new_reader):
    reader, large = new_reader(model={"context_length": 130}), part(saved(Image.new("RGB", (99, 99))), detail="high")
    fitting = await reader.prompt(user(large))
    assert fitting.max_tokens == 130 - len(fitting.ids) < 130 - 68
    for message, words in [(user(large, "x" * 20), "(68 of them for images)"), (user(large, large), "alone have 136")]:
        error = await refusal(reader.prompt(message))
        assert error.code == "context_length_exceeded"
        assert words in error.message


@pytest.mark.parametrize(
    ("changes", "takes_images", "words"),
    [
        ({}, False, "takes only text"),
        ({"config.json": b'{"model_type": "llama"}', "preprocessor_config.json": None}, None, "takes only text"),
        ({"config.json": b'{"model_type": "llava"}'}, None, "its family is 'llava'"),
        ({"config.json": None, "preprocessor_config.json": None}, True, "no config.json"),
        ({"preprocessor_config.json": None}, None, "no preprocessor_config.json"),
        ({"preprocessor_config.json": b"\xff{"}, True, "preprocessor_config.json is not a JSON object"),
        ({"preprocessor_config.json": b'{"max_image_size": {"longest_edge": 0}}'}, True, "longest_edge"),
        ({"preprocessor_config.json": b'{"do_resize": false}'}, True, "do_resize"),
        ({"config.json": b'{"model_type": "qwen2_vl"}'}, True, "no <|image_pad|>"),
    ],
)
async def test_a_model_that_cannot_be_sent_images_says_why_and_still_takes_text(
    new_reader, changes, takes_images, words
):
    files = {name: data for name, data in (tiled_files() | changes).items() if data is not None}
    reader = new_reader(files, {"takes_images": takes_images})
    # The URL is not valid, so fetching it first would give another error.
    error = await refusal(reader.prompt(user("See", part("http://"))), Unsupported)
    assert error.param == "messages[0].content[1]"
    assert words in error.message
    assert "user: Hi" in await reader.text(user("Hi"))


def test_a_file_that_only_images_need_may_be_unreadable(tmp_path, monkeypatch):
    for name, data in tiled_files().items():
        (tmp_path / name).write_bytes(data)
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path / "x" if path.name == "config.json" else path))
    assert set(tiled_files()) - set(bundle.from_folder(tmp_path)) == {"config.json"}


def test_the_cheap_test_misses_no_spelling():
    body = json.dumps({"messages": [user(IMAGE)]})
    assert may_have_images(body.encode())
    for word in ("type", "image_url"):
        for letter in word:
            assert may_have_images(body.replace(word, word.replace(letter, f"\\u{ord(letter):04X}")).encode())
    assert not may_have_images(json.dumps({"messages": [user("image", 'é {"type": "image_url"}')]}).encode())


async def test_anthropic_images_are_named_as_the_client_placed_them(new_reader):
    def block(file):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
        return {"type": "image", "source": source}

    def prompt(in_result):
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here"}, in_result]}
        turns = [user(block(FILE)), user("Q"), user(result)]
        request = msgspec.convert({"model": "m", "system": "S", "messages": turns}, MessagesRequest)
        return new_reader().prompt(*to_chat(request, keeps_places=True)["messages"])

    other = saved(noise(3, 3))
    assert [image.file for image in (await prompt(block(other))).images] == [FILE, other]
    assert (await refusal(prompt(block(b"no")))).param == "messages[2].content[0].content[1]"
    with pytest.raises(InvalidRequest, match=r"messages\[2\].content\[0\].content\[1\] needs a source"):
        prompt({"type": "image", "source": {"type": "file", "file_id": "f"}})


async def test_a_new_model_is_known_by_its_processors_class(new_reader):
    files = qwen_files()
    settings = json.loads(files["preprocessor_config.json"]) | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    newer = {"config.json": b'{"model_type": "qwen3_5"}', "preprocessor_config.json": json.dumps(settings).encode()}
    known, new = [await new_reader(one).prompt(user(IMAGE)) for one in (files, files | newer)]
    assert new.images and new.ids == known.ids
