import pytest

torch = pytest.importorskip("torch")

from moe_cluster.integrations import widening  # noqa: E402


def pair(inputs, outputs, bias):
    torch.manual_seed(0)
    stock = torch.nn.Linear(inputs, outputs, bias, dtype=torch.bfloat16)
    wide = widening.Linear(inputs, outputs, bias, dtype=torch.bfloat16)
    wide.load_state_dict(stock.state_dict())
    return stock, wide


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("shape", "outputs", "bias"), [((4, 96), 40, True), ((2, 9, 1000), 2500, False)])
def test_a_widened_layer_is_the_exact_product_rounded_once(shape, outputs, bias, mode, monkeypatch):
    _, wide = pair(shape[-1], outputs, bias)
    x = torch.randn(shape).bfloat16()
    exact = x.double() @ wide.weight.double().T + (wide.bias.double() if bias else 0)
    monkeypatch.delattr(torch.nn.Linear, "forward")
    with mode():
        y = wide(x)
    assert y.dtype == torch.bfloat16 and y.is_contiguous()
    torch.testing.assert_close(y.double(), exact.detach(), rtol=2**-8, atol=1e-5)


def test_gradients_and_wrong_shapes_are_left_to_torch():
    stock, wide = pair(32, 8, bias=True)
    x = torch.randn(16, 32).bfloat16()
    for layer in (stock, wide):
        layer(x).sum().backward()
    assert torch.equal(wide.weight.grad, stock.weight.grad)
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        wide(x.reshape(32, 16))


@pytest.mark.parametrize(("capability", "kind"), [("AVX2", widening.Linear), ("AVX512", torch.nn.Linear)])
def test_only_bfloat16_layers_on_avx2_are_widened(capability, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, dtype=torch.bfloat16), torch.nn.Linear(4, 4))
    widening.widen_dense_layers(model)
    assert [type(layer) for layer in model] == [kind, torch.nn.Linear]
