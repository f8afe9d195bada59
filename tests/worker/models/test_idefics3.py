from itertools import groupby
from math import ceil

import pytest
import torch
from PIL import Image as Picture

from corral_worker.engine.request import Image, Request
from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.checkpoint import Checkpoint
from corral_worker.models.config import read_config
from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.models.weights import Weights
from corral_worker.raw import RawTensor
from tests.support.reference import SMOLVLM
from tests.worker.images import inline
from tests.worker.local import CPU, GREEDY, generate
from tests.worker.process import request


def ask_transformers(folder, pictures, text, count, **options):
    """The prompt, its tiles' offsets and pixels, and the answer with each token's logits."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    chat = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=chat, images=pictures, return_tensors="pt", **options)
    output = model.generate(**inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True)
    prompt = inputs.input_ids[0].tolist()
    runs = groupby(range(len(prompt)), key=lambda at: prompt[at] == model.config.image_token_id)
    offsets = [next(run) for is_image, run in runs if is_image]
    return (
        prompt,
        offsets,
        inputs.pixel_values[0],
        output.sequences[0, len(prompt) :].tolist(),
        torch.cat(output.logits),
    )


def test_greedy_tokens_match_transformers_however_tiles_fall_into_steps(vision):
    noise = torch.randint(256, (40, 90, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    prompt, offsets, pixels, tokens, _ = ask_transformers(vision, [Picture.fromarray(noise.numpy())], "What?", 40)
    config = read_config(vision)
    weights = Weights([vision / "model.safetensors"], torch.float32, CPU)
    embedding = RawTensor.from_torch(Idefics3Tower(config.vision, config.hidden_size, weights)(pixels))
    assert len(offsets) == 9 and len(tokens) == 40
    # Admits both prompts, since one page is left for the first request to grow into.
    pages = 2 * ceil(len(prompt) / PAGE_SIZE) + 1

    for step_tokens in (1, 7, 1024):
        # Under different hashes they share nothing, and outgrow the cache.
        images = [Image(bytes([i] * 32), offsets, embedding) for i in range(2)]
        requests = [Request("r", prompt, 40, sampling=GREEDY, images=[image]) for image in images]
        preempted = generate(vision, requests, pages=pages, step_tokens=step_tokens)
        assert [request.output for request in requests] == [tokens] * 2
    assert preempted


@pytest.mark.parametrize("model", ["tiny", SMOLVLM])
async def test_a_worker_answers_as_transformers_does(launch, vision, model):
    files = Checkpoint(str(vision) if model == "tiny" else model)
    files.weights()
    client = launch.client("--model", files.folder, "--cache-mb", 32)
    picture = Picture.new("RGB", (300, 200), "red")
    picture.paste("blue", (100, 50, 200, 150))
    prompt, (offset,), pixels, tokens, logits = ask_transformers(
        files.folder, [picture], "Describe the image.", 10, do_image_splitting=False
    )
    item = {
        "content_hash": bytes(32),
        "encoder_input": inline(pixels),
        "placeholders": [{"offset": offset, "length": read_config(files.folder).vision.tile_tokens}],
    }
    fields = {"max_new_tokens": 10, "ignore_eos": False, "no_stop_trim": True, "return_logprob": True}
    await client.until_healthy()
    complete = await client.complete(request(prompt, mm_inputs={"items": [item]}, top_logprobs_num=5, **fields))
    assert complete.output_ids == tokens
    found = torch.tensor([row.values for row in complete.output_logprobs.top_logprobs])
    torch.testing.assert_close(found, logits.log_softmax(-1).topk(5).values, atol=2e-3, rtol=0)
