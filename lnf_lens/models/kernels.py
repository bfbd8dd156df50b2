"""Float32 linear layers on oneDNN, which on AMD processors is up to twice as fast as PyTorch's default, MKL."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lnf_lens.models.narrow import Narrow, linear_by_blocks

_AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# Without AVX-512, oneDNN runs at half speed on weights that are stored by input, as GPT-2's are, and MKL does not.
_ANY_LAYOUT = torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN builds a kernel for each new shape, which small weights never repay.
_LEAST_WEIGHTS = 2**16


class FastLinear(TorchFunctionMode):
    """Inside this context the model's own modules run, on the same weights and in the same precision."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _AVAILABLE and not kwargs:
            if func is torch.nn.functional.linear and _suits(*args):
                return _with_gradient(*args)
            if func is torch.addmm and args[0].ndim == 1 and _suits(args[1], args[2], args[0]):
                return _with_gradient(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad)):
        return False
    dense = type(weight) in (Tensor, torch.nn.Parameter, Narrow) and not isinstance(x, Narrow)
    large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS
    return dense and large and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.ndim > 1 and x.numel() > 0


def _with_gradient(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        return _DifferentiableLinear.apply(x, weight.detach(), None if bias is None else bias.detach())
    return _linear(x, weight, bias)


class _DifferentiableLinear(torch.autograd.Function):
    """oneDNN's kernel has no gradient of its own. The input's is the same product with the weights transposed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return _with_gradient(gradient, weight.T), None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Narrow):
        return linear_by_blocks(_linear, x, weight, bias)
    if weight.stride(1) != 1 and not _ANY_LAYOUT:
        # In this form, `FastLinear` doesn't take it back.
        return torch.nn.functional.linear(input=x, weight=weight, bias=bias)
    # oneDNN has only a slow reference kernel for strided views, such as GPT-2's W_Q inside its fused W_QKV.
    if not weight.is_contiguous() and not weight.T.is_contiguous():
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
