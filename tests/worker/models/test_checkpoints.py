import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from corral_worker.errors import StartupError
from corral_worker.models.config import read_config
from tests.worker.local import copy_model, edit_json, load


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel; supported: LlamaForCausalLM, Qwen2ForCausalLM, Qwen3",
        ),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope scaling yarn; supported: default"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope scaling linear; supported: default"),
        ({"hidden_act": "gelu"}, "activation gelu; supported: silu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"compression_config": {"format": "int"}}, "quantized checkpoint: config.json sets compression_config"),
        ({"model_type": "granite"}, "model_type granite, but LlamaForCausalLM needs llama"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"model_type": "mistral", "max_position_embeddings": 8192}, "sliding_window is 4096"),
        ({"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1}}, "low_freq"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types entry sliding_attention"),
        ({"attention_chunk_size": 8}, "sets attention_chunk_size"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters for each kind of layer"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.input_layernorm.weight and 8 more, which"),
        ({"hidden_size": "wide"}, "is invalid"),
        (
            {"intermediate_size": 96},
            r"gate_proj.weight has shape \(128, 64\), but config.json implies \(96, 64\)",
        ),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_configuration_that_cannot_be_run_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        load(copy_model(tiny, tmp_path, **changes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_or_cut_file_is_named(tiny, tmp_path, name):
    path = copy_model(tiny, tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        load(tmp_path)
    path.unlink()
    with pytest.raises(StartupError, match=name):
        load(tmp_path)


def test_a_bad_sampling_default_is_refused(tiny, tmp_path):
    edit_json(copy_model(tiny, tmp_path) / "generation_config.json", top_p=3)
    with pytest.raises(StartupError, match="top_p"):
        read_config(tmp_path)


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json", "adapter_config.json"])
def test_a_file_that_changes_what_the_weights_mean_is_refused(tiny, tmp_path, name):
    (copy_model(tiny, tmp_path) / name).write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(StartupError, match=name):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mlp.up_proj.weight", torch.ones(128, 64).to(torch.float8_e4m3fn), "up_proj.weight is F8_E4M3"),
        ("mlp.up_proj.weight", torch.ones(128, 64, dtype=torch.int8), "up_proj.weight is I8"),
        ("mlp.up_proj.weight_scale", torch.ones(()), "up_proj.weight_scale, which"),
        ("self_attn.q_proj.bias", torch.ones(64), "q_proj.bias, which"),
        ("self_attn.q_norm.weight", torch.ones(16), "q_norm.weight, which"),
    ],
)
def test_a_tensor_that_config_json_does_not_explain_is_refused(tiny, tmp_path, name, tensor, message):
    weights = load_file(tiny / "model.safetensors") | {f"model.layers.1.{name}": tensor}
    save_file(weights, copy_model(tiny, tmp_path) / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": -1},
        {"sliding_window": 8, "use_sliding_window": False},
        {"is_causal": None},
        {"model_type": "mistral", "sliding_window": None},
    ],
    ids=str,
)
def test_what_changes_no_logit_is_accepted(tiny, tmp_path, changes):
    extras = {"v_head.summary.weight": torch.ones(1, 64), "model.rotary_emb.cos_cached": torch.ones(4)}
    save_file(
        load_file(tiny / "model.safetensors") | extras, copy_model(tiny, tmp_path, **changes) / "model.safetensors"
    )
    assert load(tmp_path)[0].logits(torch.ones(1, 64)).equal(load(tiny)[0].logits(torch.ones(1, 64)))


def test_a_tensor_in_two_shards_is_refused(tiny, tmp_path):
    (copy_model(tiny, tmp_path) / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "b.safetensors")
    shards = {"lm_head.weight": "a.safetensors", "model.norm.weight": "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(StartupError, match=r"model\.norm\.weight in two files"):
        load(tmp_path)


def test_a_generation_default_that_is_not_applied_is_named(tiny, tmp_path, caplog):
    edit_json(copy_model(tiny, tmp_path) / "generation_config.json", suppress_tokens=[5])
    read_config(tmp_path)
    assert "suppress_tokens" in caplog.text
