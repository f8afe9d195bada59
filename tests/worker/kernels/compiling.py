"""Compiles, without a GPU, exactly the kernels that a model launches, and prints what each needs as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from corral_worker.kernels.triton_ops import TritonKernels
from corral_worker.models.llama import Llama
from tests.worker.kernels.synthetic import RandomWeights, make_config, scattered

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}
CPU = torch.device("cpu")


def launches(head_size):
    found = []
    triton.JITFunction.run = lambda kernel, *arguments, grid, warmup, **options: found.append(
        (kernel, arguments, options)
    )
    batch, cache = scattered([(1, 20), (5, 5)], 8, head_size, torch.bfloat16, CPU)
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": head_size, "num_hidden_layers": 1}
    for architecture in ("LlamaForCausalLM", "Qwen3ForCausalLM"):
        config = make_config(architecture, hidden_size=32 * head_size, **sizes)
        Llama(config, RandomWeights(torch.bfloat16, CPU), TritonKernels())(batch, [cache])
    TritonKernels.draw(torch.zeros(2, 128_256), np.zeros((4, 2)))
    return found


def source(kernel, arguments):
    """Specialised as a launch would be: on constants, and on what is a multiple of 16."""
    signature, constants, aligned = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = (
            POINTERS[value.dtype] if is_tensor else "fp32" if isinstance(value, float) else "i32"
        )
        if is_tensor or (isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize):
            aligned[parameter.num,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def prefetch_buffers(compiled):
    """For each operand that the loop copies into shared memory ahead of its use, how many blocks that holds."""
    return [int(count) for count in re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+xbf16", compiled.asm["ttgir"])]


def main(target_name):
    target, report = TARGETS[target_name], {}
    torch.version.hip = "any" if target.backend == "hip" else None
    for head_size in (64, 128):
        for kernel, arguments, options in launches(head_size):
            compiled = triton.compile(source(kernel, arguments), target, options)
            report[compiled.hash, head_size] = {
                "kernel": kernel.__name__,
                "head_size": head_size,
                "shared": compiled.metadata.shared,
                "buffers": prefetch_buffers(compiled),
                "spilled": spilled_bytes(compiled.asm["cubin"]) if target.backend == "cuda" else None,
            }
    print(json.dumps(list(report.values())))


if __name__ == "__main__":
    main(sys.argv[1])
