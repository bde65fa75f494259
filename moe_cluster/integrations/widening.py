"""Dense layers on a CPU without bfloat16 instructions, where torch multiplies such weights by one row at a time.

Once the experts are elsewhere, that is most of a batch's time. In float32 it is several times quicker.
"""

import threading

import torch

_LEAST_ROWS = 4  # For fewer, widening the weights takes longer than it saves.
_PIECE_WEIGHTS = 1 << 20  # that are widened at a time, so that they stay in the cache


class _Scratch(threading.local):
    """Fresh memory for each piece would cost more in page faults than the product does."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.floats = torch.empty(_PIECE_WEIGHTS, dtype=torch.float32, device="cpu")


_scratch = _Scratch()


class Linear(torch.nn.Linear):
    """The weights stay in bfloat16. Sums are in float32, as they are in torch's own."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self._gains(input):
            return super().forward(input)
        columns = input.reshape(-1, self.in_features).float().T
        y = columns.new_empty(self.out_features, columns.shape[1])
        outputs = _PIECE_WEIGHTS // self.in_features
        for piece, out in zip(self.weight.split(outputs), y.split(outputs), strict=True):
            widened = _scratch.floats[: piece.numel()].view(piece.shape).copy_(piece)
            torch.mm(widened, columns, out=out)
        if self.bias is not None:
            y += self.bias[:, None]
        return y.T.to(input.dtype, memory_format=torch.contiguous_format).reshape(*input.shape[:-1], -1)

    def _gains(self, input: torch.Tensor) -> bool:
        if input.numel() < _LEAST_ROWS * self.in_features or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        is_plain = type(input) is torch.Tensor and type(self.weight) is torch.nn.Parameter
        fits = self.weight.shape == (self.out_features, input.shape[-1]) and self.in_features == input.shape[-1]
        return is_plain and fits and input.is_cpu and input.dtype == self.weight.dtype == torch.bfloat16


def widen_dense_layers(model: torch.nn.Module) -> None:
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            module.__class__ = Linear
