"""Tiny vision models' files, pictures, and the router's way from a chat with images to a prompt."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from corral.dispatch.admission import Admission, QueueSettings
from corral.domain.images import ImageSettings
from corral.domain.workers import ServedModel
from corral.engines.media.packer import Packer
from corral.gateway.apis.chat import ChatApi
from corral.gateway.generation.images import ImageLoader, RequestImages
from corral.gateway.generation.messages import image_parts
from corral.gateway.generation.preprocess import count_tokens, preprocess
from corral.gateway.generation.prompts import Preprocessor
from corral.prompts.tokenizer import Tokenizer
from corral.telemetry.context import RequestContext
from tests.support import tiny_vision_model

QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
)
#: Each spells its settings as that generation's checkpoints do.
QWEN_SETTINGS = {
    "qwen2_vl": {"min_pixels": 3136, "max_pixels": 50176, "patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
    "qwen2_5_vl": {"min_pixels": 3136, "max_pixels": 12845056, "size": {"shortest_edge": 9, "longest_edge": 9}},
    "qwen3_vl": {
        "size": {"shortest_edge": 4096, "longest_edge": 65536},
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
}
TILED_SETTINGS = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}


def tiled_files(template=tiny_vision_model.CHAT_TEMPLATE, **settings):
    """An Idefics3 with up to 4 by 4 tiles of 32 pixels, and 4 tokens a tile."""
    files = _files("idefics3", tiny_vision_model.SPECIAL_TOKENS, template, TILED_SETTINGS | settings)
    return files | {"processor_config.json": b'{"image_seq_len": 4}'}


def qwen_files(kind="qwen3_vl"):
    return _files(kind, QWEN_TOKENS, QWEN_TEMPLATE, QWEN_SETTINGS[kind])


def _files(kind, special, template, settings):
    vocab = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Backend(models.BPE(vocab=vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    documents = {
        "tokenizer_config.json": {"chat_template": template, "eos_token": special[2 if kind == "idefics3" else 1]},
        "config.json": {"model_type": kind},
        "preprocessor_config.json": settings,
    }
    return {"tokenizer.json": backend.to_str().encode()} | {k: json.dumps(v).encode() for k, v in documents.items()}


def noise(width, height, mode="RGB"):
    values = np.random.default_rng(width * height).integers(0, 256, (height, width, 4), np.uint8)
    picture = Image.fromarray(values)
    return picture.convert(mode) if "A" in mode else picture.convert("RGB").convert(mode)


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def part(source, **fields):
    """An image part, of a file's bytes or of a URL."""
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def values(*images):
    with Packer("float32", shared=False) as packer:
        tensor = packer.pixels(images)
    return np.frombuffer(tensor.data, "<f4").reshape(tensor.shape)


class Reader:
    """One loader and one model."""

    def __init__(self, files, model=None, **settings):
        self.tokenizer = Tokenizer(files)
        self.model = ServedModel("seer", "seer", **(model or {}))
        self.loader = ImageLoader(
            ImageSettings(**settings), Admission(8, QueueSettings(8, 60), "images"), "inline", 256
        )

    def new_request(self):
        return RequestImages(self.loader, RequestContext(), lambda size: None)

    async def prompt(self, *messages, max_tiles=None, request_images=None, **fields):
        request, _ = ChatApi.decode(json.dumps({"messages": messages, **fields}).encode())
        with request_images or self.new_request() as loading:
            parts = image_parts(request.input.messages)
            images = await loading.load(parts, Preprocessor(self.model, self.tokenizer), max_tiles)
        preprocessor = Preprocessor(self.model, self.tokenizer, images)
        [prompt] = preprocess(request, preprocessor).prompts
        assert count_tokens(request.input, request.fields, preprocessor) == len(prompt.ids)
        return prompt

    async def image(self, source, max_tiles=None, **fields):
        [image] = (await self.prompt(user(part(source, **fields)), max_tiles=max_tiles)).images
        return image

    async def text(self, *messages, **fields):
        """The prompt, with one placeholder for each image."""
        prompt = await self.prompt(*messages, **fields)
        return self.tokenizer.decode(prompt.unexpanded_ids, skip_special_tokens=False)
