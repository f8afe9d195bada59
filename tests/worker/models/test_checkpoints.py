import pytest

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
