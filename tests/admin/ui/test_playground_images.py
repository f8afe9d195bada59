"""Images in the playground. A scripted engine shows what was sent."""

import base64
import io
import json
import random

from PIL import Image
from playwright.sync_api import expect

from tests.support.http_engine import ANSWER, answering

# As the browser gives a page the files that are pasted or dropped.
GIVE_FILE = """(target, [how, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(how === "paste" ? new ClipboardEvent(how, options) : new DragEvent(how, options));
}"""
CORNER = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 1, 1).data]"


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=0)
    return file.getvalue()


def part(file):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}}


def test_images_are_attached_refused_sent_and_kept_after_a_failure(guarded, tab, http_engine, tmp_path):
    red, green, blue = (png(Image.new("RGB", (40, 30), colour)) for colour in ("red", "lime", "blue"))
    photo = png(Image.frombytes("RGB", (1000, 1000), random.randbytes(3_000_000)))  # more than other forms may have
    engine = http_engine()
    guarded.add(engine.url)
    tab.follow("Playground")
    attached = tab.page.get_by_role("list", name="Attached images").get_by_role("img")
    shown = tab.page.get_by_role("log").get_by_role("img")

    def pick(files):
        for name, file in files.items():
            (tmp_path / name).write_bytes(file)
        with tab.page.expect_file_chooser() as chooser:
            tab.press("Attach images")
        chooser.value.set_files([tmp_path / name for name in files])

    def sent():
        return [message["content"] for message in json.loads(engine.requests[-1].body)["messages"]]

    refused = {"notes.txt": b"words", "broken.png": b"words", "huge.png": bytes(20 * 2**20 + 1)}
    pick(refused | {"red.png": red, "photo.png": photo})
    expect(attached).to_have_count(2)
    for words in (
        "notes.txt is not a PNG",
        "broken.png is not a PNG",
        "huge.png is too large: the limit is 20 MB",
    ):
        expect(tab.main.get_by_role("alert")).to_contain_text(words)
    tab.check_accessibility()
    tab.field("Message").evaluate(GIVE_FILE, ["paste", "green.png", list(green)])
    tab.main.evaluate(GIVE_FILE, ["drop", "blue.png", list(blue)])
    tab.press("Remove green.png")
    tab.fill("Message", "What are these?")
    tab.press("Send")

    tab.sees("s in total")
    first = [part(red), part(photo), part(blue), {"type": "text", "text": "What are these?"}]
    assert sent() == [first]
    expect(attached).to_have_count(0)
    expect(shown).to_have_count(3)
    assert tab.page.get_by_role("img", name="blue.png").evaluate(CORNER) == [0, 0, 255, 255]

    # An image needs no words, earlier ones are sent again, and a refused one is attached again.
    engine.on_chat(answering(400, '{"error": {"message": "too many images"}}'))
    pick({"green.png": green})
    tab.press("Send")
    tab.sees("Failed: too many images")
    assert sent() == [first, ANSWER, [part(green)]]
    expect(attached).to_have_accessible_name("green.png")

    tab.press("Clear")
    expect(tab.main.get_by_role("img")).to_have_count(0)
