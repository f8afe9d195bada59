import pytest
import torch

from corral_worker.models.linear import Linear


@pytest.mark.parametrize("scale", [1e-6, 0.02, 1e6], ids=["too small for float16", "usual", "too large"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_product_has_float32s_precision_however_the_weights_are_kept(stored, scale):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(70, 300).to(stored).float() * 2 ** torch.tensor(scale).log2().round(),
        torch.randn(70) * scale,
        torch.randn(2, 5, 300),
    )
    expected = x.double() @ weight.double().T + bias
    assert (Linear(weight, bias)(x) - expected).norm() < 1e-6 * expected.norm()


def test_one_row_that_is_too_small_for_float16_keeps_its_precision():
    weight = torch.randn(70, 300).bfloat16().float()
    weight[5] *= 2**-20
    torch.testing.assert_close(Linear(weight)(weight[None, 5])[0, 5], weight[5].square().sum(), rtol=1e-5, atol=0)
