import sys

from tests.support.processes import Process


def test_the_serving_part_of_make_gpu_passes_at_a_tiny_size(cleanup):
    script = Process([sys.executable, "-m", "benchmarks.gpu.serving", "--size", "tiny"])
    cleanup.callback(script.kill)
    assert script.popen.wait(500) == 0, script.output
    assert script.output.count("with triton kernels") == 3 and script.output.count(": right\n") == 4
