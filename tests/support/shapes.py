"""Holds every function and dataclass of the package to its jaxtyping annotations, for as long as the tests run.

jaxtyping's own decorator checks every argument before the call. That slows functions that take no array, and hides the
`LensError` that bad input should get. Its import hook fails on Python 3.15. So a hook of ours applies `checked`.
"""

import ast
import dataclasses
import functools
import inspect
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType
from typing import TypeAliasType, get_args

from beartype import BeartypeConf
from beartype.door import is_bearable
from jaxtyping import AbstractArray, jaxtyped

INT_IS_A_FLOAT = BeartypeConf(is_pep484_tower=True)


def enforce(package):
    """Call this before the package's modules are imported."""

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            spec = PathFinder.find_spec(name, path) if name.startswith(f"{package}.") else None
            if spec:
                spec.loader = CheckingLoader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)


class CheckingLoader(SourceFileLoader):
    """Decorates each function and class with `checked`. It neither reads nor writes cached bytecode."""

    def get_code(self, name):
        tree = ast.parse(self.get_source(name))
        for node in list(ast.walk(tree)):
            decorator = ast.Name("__checked__", ast.Load())
            if isinstance(node, ast.FunctionDef):
                node.decorator_list.append(ast.copy_location(decorator, node))
            elif isinstance(node, ast.ClassDef):
                node.decorator_list.insert(0, ast.copy_location(decorator, node))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        module.__checked__ = checked
        super().exec_module(module)


def has_shape(hint):
    if isinstance(hint, TypeAliasType):
        return has_shape(hint.__value__)
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(has_shape, get_args(hint)))


def checked(function):
    """After a call returns, its arrays must fit their annotations, with one length for each axis name."""
    if isinstance(function, type):
        if dataclasses.is_dataclass(function) and "__init__" in vars(function):
            function.__init__ = checked(function.__init__)
        return function
    hints = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    if not hints:
        return function
    parameters, passed = list(inspect.signature(function).parameters), set()

    def checking(*arguments, **options):
        result = function(*arguments, **options)
        values = dict(zip(parameters, arguments, strict=False)) | options | {"return": result}
        found = tuple((name, described(values[name])) for name in hints if name in values)
        # A check takes far longer than a small call, and the same shapes would get the same verdict.
        if found not in passed:
            with jaxtyped("context"):
                for name, _ in found:
                    if not is_bearable(values[name], hints[name], conf=INT_IS_A_FLOAT):
                        where = f"{function.__module__}.{function.__qualname__}"
                        raise TypeError(f"in {where}, {name} is not {hints[name]}: {dict(found)}")
            passed.add(found)
        return result

    # The package tells its own hooks from a user's by their globals, so the wrapper takes the function's module name.
    scope = globals() | {"__name__": function.__module__}
    return functools.wraps(function)(FunctionType(checking.__code__, scope, closure=checking.__closure__))


def described(value):
    """All that a verdict can depend on: types, dtypes and shapes."""
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.shape
    if isinstance(value, tuple | list):
        return type(value), *map(described, value)
    if isinstance(value, dict):
        return type(value), *map(described, value.items())
    return type(value)
