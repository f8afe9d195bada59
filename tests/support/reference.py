"""The real model, and what transformers makes of it."""

from functools import cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@cache
def _loaded():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM), AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


def user(text):
    return [{"role": "user", "content": text}]


@cache
def greedy(text, max_tokens, chat=True):
    """The answer, and the counts of prompt and completion tokens."""
    tokenizer, model = _loaded()
    if chat:
        inputs = tokenizer.apply_chat_template(user(text), add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(text, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, length:]
    return tokenizer.decode(answer, skip_special_tokens=True), length, len(answer)
