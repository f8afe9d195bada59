import subprocess
import sys
from pathlib import Path

# What Corral installs, and a GPU machine need not have.
ABSENT = ("corral", "safetensors", "huggingface_hub", "llguidance", "grpc", "click", "tokenizers", "hypothesis")


def test_the_kernels_tests_and_benchmarks_need_no_other_package():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))
import benchmarks.gpu.kernels
from tests.worker.kernels import test_attention, test_compiling, test_sampling, test_twins, test_whole_model
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
