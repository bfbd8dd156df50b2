"""Tells one model from another by content, so that saved work is reused only for the model that made it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn import Module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lnf_lens.digest import digest

# Code from these packages is named by their versions. Any other code can change with no sign that we could hash.
_LIBRARIES = {"torch", "transformers", "transformer_lens", "accelerate", "peft", "bitsandbytes", "torchao", "lnf_lens"}
# These say where a model lies, what it is called or what it last did, and not what it computes.
_INCIDENTAL = {
    "training",
    "name",
    "name_or_path",
    "model_name",
    "tokenizer_name",
    "tokenizer",
    "ctx",
    "device",
    "hf_device_map",
    "n_devices",
    "init_weights",
    "max_seq_len_cached",
    "transformers_version",
}
# PEFT keeps every adapter's weights, and only these say which of them act.
_PRIVATE_SETTINGS = {"_active_adapter", "_disable_adapters"}


def weights_fingerprint(modules: Iterable[Module]) -> str:
    """A hash of every byte of every weight and buffer."""
    tensors = {id(tensor): tensor for module in modules for tensor in _own_tensors(module)}
    return _hash(tensors.values())


def _hash(tensors: Iterable[torch.Tensor]) -> str:
    total = xxhash.xxh3_128()
    for tensor in chain.from_iterable(map(_in_memory, tensors)):
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def _in_memory(tensor: Any) -> list[torch.Tensor]:
    """A narrow or quantised weight is a wrapper around other tensors, such as its integers and their scales."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [held for name in names for held in _in_memory(getattr(tensor, name))]


def _own_tensors(module: Module) -> list[torch.Tensor]:
    buffers = dict(module.named_buffers(recurse=False))
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
        # These rewrite their frequencies to suit each input's length.
        buffers.pop("inv_freq", None)
    return [*module.parameters(recurse=False), *buffers.values()]


def settings_fingerprint(modules: Iterable[Module], configurations: Iterable[dict[str, Any]]) -> str:
    """A hash of the configurations, and of each module's class and attributes: a norm's `eps`, an MLP's `act_fn`."""
    modules = list(modules)
    seen = {id(module): module for module in modules}
    of_modules = [[type(module), _settings(vars(module))] for module in modules]
    of_configurations = [_settings(configuration) for configuration in configurations]
    return digest([_describe(piece) for piece in _pieces([of_modules, of_configurations], seen)])


def _settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Private data are caches and registries. A private function is a method that someone has replaced."""
    relevant = {name: value for name, value in attributes.items() if name not in _INCIDENTAL}
    return {name: value for name, value in relevant.items() if not _is_private(name) or callable(value)}


def _is_private(name: str) -> bool:
    return name.startswith("_") and name not in _PRIVATE_SETTINGS


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """`value` and all that it holds, at any depth. A function or module in `seen` is not opened again."""
    yield value
    if callable(value):
        if id(value) in seen:
            return
        seen[id(value)] = value
    for held in _held_by(value):
        yield from _pieces(held, seen)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, Module):
        return [_settings(vars(value)), _own_tensors(value), list(value.children())]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return [value.__defaults__, _closed_over(value)]
    if inspect.isbuiltin(value) and isinstance(value.__self__, torch.Tensor):
        return [value.__self__]
    return []


def _closed_over(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        # A variable that was never assigned has an empty cell.
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _describe(piece: Any) -> Any:
    """One piece as JSON, without what it holds, and the same in every process."""
    if piece is None or isinstance(piece, bool | int | float | str):
        return piece
    if isinstance(piece, list | tuple | dict):
        return {"length": len(piece)}
    if isinstance(piece, torch.Tensor):
        return _hash([piece])
    if isinstance(piece, np.ndarray | np.generic):
        return digest(piece)
    if isinstance(piece, torch.dtype):
        return str(piece)
    return _code_name(piece)


def _code_name(value: Any) -> str:
    """The full name of a function or class, or else of the value's class: `torch.nn.functional.silu`."""
    if inspect.isfunction(value):
        # The line tells one lambda from another.
        code = value.__code__
        line = f":{code.co_firstlineno}" if code.co_name == "<lambda>" else ""
        return f"{value.__globals__.get('__name__')}.{code.co_qualname}{line}"
    named = value if inspect.isclass(value) or inspect.isbuiltin(value) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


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
    """Where the model runs the user's own code, if it does: a class such as `MyNorm`, or `MLP.act_fn`."""
    modules = list(modules)
    seen = {id(module): module for module in modules}
    for module in modules:
        if _is_foreign(module):
            return type(module).__name__
        for name, value in _settings(vars(module)).items():
            if any(map(_is_foreign, _pieces(value, seen))):
                return f"{type(module).__name__}.{name}"
    return None


def _is_foreign(piece: Any) -> bool:
    if isinstance(piece, Module):
        return _package_of(type(piece).forward) not in _LIBRARIES
    # A partial or a bound method is judged by the function that it holds.
    if not callable(piece) or isinstance(piece, partial) or inspect.ismethod(piece):
        return False
    return _code_name(piece).partition(".")[0] not in _LIBRARIES


def _package_of(function: Callable[..., Any]) -> str:
    """Where the code lies. `__module__` would not do, since `functools.wraps` copies it."""
    if isinstance(function, partial):
        return _package_of(function.func)
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return module.partition(".")[0]
