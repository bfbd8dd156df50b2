"""Tells one model from another by content, so that saved work is reused only for the model that made it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import xxhash
from torch.nn import Module

from lnf_lens.digest import digest

# Code from these packages is named by their versions. Any other code can change with no sign that we could hash.
_LIBRARIES = {"torch", "transformers", "transformer_lens", "accelerate", "peft", "bitsandbytes", "lnf_lens"}
# These say where a model lies, what it is called or what it last did, and not what it computes.
_INCIDENTAL = {
    "training",
    "name",
    "name_or_path",
    "model_name",
    "tokenizer_name",
    "device",
    "n_devices",
    "max_seq_len_cached",
    "transformers_version",
}


def weights_fingerprint(modules: Iterable[Module]) -> str:
    """A hash of every byte of every weight and buffer."""
    tensors = {id(tensor): tensor for module in modules for tensor in _own_tensors(module)}
    total = xxhash.xxh3_128()
    for tensor in tensors.values():
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return total.hexdigest()


def _own_tensors(module: Module) -> list[torch.Tensor]:
    buffers = dict(module.named_buffers(recurse=False))
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
        # These rewrite their frequencies to suit each input's length.
        buffers.pop("inv_freq", None)
    return [*module.parameters(recurse=False), *buffers.values()]


def settings_fingerprint(modules: Iterable[Module], configurations: Iterable[dict[str, Any]]) -> str:
    """A hash of the configurations, and of each module's class and plain attributes, such as a norm's `eps`."""
    of_modules = [[type(module).__qualname__, _plain_entries(vars(module))] for module in modules]
    return digest(of_modules, [_plain_entries(configuration) for configuration in configurations])


def _plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    public = {name: value for name, value in entries.items() if not name.startswith("_") and name not in _INCIDENTAL}
    return {name: value for name, value in public.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def has_pytorch_hooks(modules: Iterable[Module]) -> bool:
    """Whether the user has attached a PyTorch hook, or replaced a module's `forward`."""
    registry = torch.nn.modules.module
    functions = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    for module in modules:
        functions += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module):
            functions.append(module.forward)
    return any(_package_of(function) not in _LIBRARIES for function in functions)


def foreign_class(modules: Iterable[Module]) -> str | None:
    """The name of a module's class whose `forward` is the user's own code, if there is one."""
    classes = dict.fromkeys(type(module) for module in modules)
    return next((kind.__name__ for kind in classes if _package_of(kind.forward) not in _LIBRARIES), None)


def _package_of(function: Callable[..., Any]) -> str:
    """Where the code lies. `__module__` would not do, since `functools.wraps` copies it."""
    if isinstance(function, partial):
        return _package_of(function.func)
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return module.partition(".")[0]
