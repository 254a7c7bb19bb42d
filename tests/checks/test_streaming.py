import torch

from fsdp_convert.checks.streaming import Streamed
from fsdp_convert.tensors.lazy import InMemory, cast


def test_a_linear_layer_of_many_bands_gives_the_whole_product():
    generator = torch.Generator().manual_seed(0)
    weight, inputs, bias = (torch.randn(shape, generator=generator) for shape in ((5003, 601), (2, 7, 601), (5003,)))
    streamed = Streamed(cast(InMemory(weight.bfloat16()), torch.float32))
    expected = torch.nn.functional.linear(inputs, weight.bfloat16().float(), bias)
    torch.testing.assert_close(torch.nn.functional.linear(inputs, streamed, bias), expected, rtol=1e-4, atol=1e-3)
