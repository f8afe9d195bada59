"""A tiny Idefics3, SmolVLM's architecture, with random weights, made without the network."""

import json
from pathlib import Path

CONTEXT_LENGTH = 2048
TILE_SIZE = 32
TILE_TOKENS = 4
END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<end_of_utterance>"
IMAGE_TOKEN = 3
SPECIAL_TOKENS = [
    END_OF_TEXT,
    TURN_START,
    TURN_END,
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
CHAT_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] + ': ' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<image>{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}"
    "{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_tiny_vision_model(folder: Path, seed: int = 0) -> Path:
    """Write the model, a tokenizer with one token per byte, a chat template and the processor's settings.

    An image is split into at most 4 by 4 tiles, and a global one. Id 2 ends a sequence. Returns `folder`.
    """
    # Imported here so that collecting tests stays quick.
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration, PreTrainedTokenizerFast

    vocab = {token: i for i, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab=vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=TURN_START,
        eos_token=TURN_END,
        pad_token=END_OF_TEXT,
        chat_template=CHAT_TEMPLATE,
        model_max_length=CONTEXT_LENGTH,
    ).save_pretrained(folder)

    processor = {"processor_class": "Idefics3Processor"}
    steps = ("convert_rgb", "image_splitting", "normalize", "pad", "rescale", "resize")
    preprocessor = {
        **{f"do_{step}": True for step in steps},
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_image_size": {"longest_edge": TILE_SIZE},
        "size": {"longest_edge": 4 * TILE_SIZE},
        "resample": 1,
        "rescale_factor": 1 / 255,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | preprocessor))
    (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_len": TILE_TOKENS}))

    # With the usual 0.02, the model repeats one token whatever the prompt.
    sizes = {"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    tokens = {"pad_token_id": vocab[END_OF_TEXT], "bos_token_id": vocab[TURN_START], "eos_token_id": vocab[TURN_END]}
    config = Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": len(vocab),
            "hidden_size": 64,
            "num_key_value_heads": 2,
            "max_position_embeddings": CONTEXT_LENGTH,
            **sizes,
            **tokens,
        },
        vision_config={"hidden_size": 48, "image_size": TILE_SIZE, "patch_size": 8, **sizes},
        scale_factor=2,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=vocab[END_OF_TEXT],
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = Idefics3ForConditionalGeneration(config)
        # Biases start at 0 and norms at 1, which would hide one that is left out.
        for parameter in [*model.model.vision_model.parameters(), *model.model.connector.parameters()]:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        model.save_pretrained(folder)
    return folder
