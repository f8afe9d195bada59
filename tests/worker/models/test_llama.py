from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from corral_worker.cli import DEFAULT_MODEL
from corral_worker.engine.request import Chunk, Request
from tests.worker.kernels.synthetic import batch_of
from tests.worker.local import (
    CPU,
    GREEDY,
    copy_model,
    edit_json,
    generate,
    load,
    random_prompt,
    reference,
    reference_tokens,
)


def assert_same_logits(model, expected_model, prompt):
    """At every position, over pages that are out of order."""
    llama, caches = load(model)
    batch = batch_of([Chunk(Request("r", prompt, 1), prompt, 0, [5, 2, 9, 0], samples=True)], CPU)
    batch = replace(batch, logit_rows=torch.arange(len(prompt)))
    with torch.no_grad():
        expected = expected_model(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(llama(batch, caches), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "qwen2"},
        {"model_type": "qwen3", "head_dim": 32},
        {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True},
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1, "head_dim": 32},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rms_norm_eps": 0.1},
    ],
    ids=str,
)
def test_logits_match_transformers(tiny, tmp_path, changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(copy_model(tiny, tmp_path, **changes))).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide a mix-up
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model, random_prompt(50))


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_model_uses_the_tables_that_are_stored(tiny, tmp_path, dropped):
    weights = {name: tensor for name, tensor in load_file(tiny / "model.safetensors").items() if name != dropped}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)  # as in old checkpoints
    save_file(weights, copy_model(tiny, tmp_path, tie_word_embeddings=True) / "model.safetensors")
    assert_same_logits(tmp_path, reference(tmp_path), random_prompt(50))


@pytest.mark.parametrize("place", [{}, {"original_max_position_embeddings": 32}])
def test_the_original_context_is_found_where_transformers_finds_it(tiny, tmp_path, place):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= dict.fromkeys(place, 512)
    copy_model(tiny, tmp_path, rope_parameters=None, rope_scaling=rope, **place)
    assert_same_logits(tmp_path, reference(tmp_path), random_prompt(50))


def test_sharded_bfloat16_checkpoint_with_the_old_rope_spelling(tiny, tmp_path):
    reference(tiny).bfloat16().save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    expected = reference(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=500.0)
    assert_same_logits(tmp_path, expected, random_prompt(50))


def test_smollm2_gives_transformers_logits_and_tokens():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected = reference(DEFAULT_MODEL)
    assert_same_logits(DEFAULT_MODEL, expected, prompt)

    request = Request("r", prompt, 8, sampling=GREEDY)
    generate(DEFAULT_MODEL, [request])
    assert request.output == reference_tokens(expected, prompt, 8)
    assert "Paris" in tokenizer.decode(request.output)
