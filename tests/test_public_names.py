"""What editors, type checkers and `help` show of the public names."""

import ast
import doctest
import functools
import inspect
import pkgutil
from importlib import import_module
from typing import get_args, get_type_hints

import numpy as np
import pandas as pd
import pytest

import lnf_lens as ll
from lnf_lens.statistics import Sample
from support.commands import ROOT


def test_every_lazy_import_is_public():
    statements = ast.parse((ROOT / "lnf_lens/__init__.py").read_text(encoding="utf-8")).body
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    assert all(each.is_lazy for each in imports)
    assert sorted(alias.name for each in imports for alias in each.names) == sorted(ll.__all__)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("lnf_lens.")


def classes_in(hint):
    own = [hint] if inspect.isclass(hint) else []
    return own + [found for part in get_args(hint) for found in classes_in(part)]


def methods_of(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        member = inspect.unwrap(member)
        if inspect.isfunction(member) and not name.startswith("_"):
            yield member


def everything_public():
    """The public names, their methods, the classes that any of those return, and so on."""
    waiting = [getattr(module, name) for module in (ll, ll.hooks) for name in module.__all__]
    # Some files import these for type checkers only.
    names = {name: getattr(ll, name) for name in ll.__all__} | {"HookedTransformer": object, "pd": pd}
    found = set()
    while waiting:
        thing = waiting.pop()
        if thing in found or not is_ours(thing):
            continue
        found.add(thing)
        if inspect.isclass(thing):
            waiting += methods_of(thing)
        else:
            waiting += classes_in(get_type_hints(thing, localns=names).get("return"))
    return found


def test_every_public_function_class_and_method_has_a_docstring():
    public = {f"{thing.__module__}.{thing.__qualname__}": thing for thing in everything_public()}
    assert "lnf_lens.interventions.effects.Effects.summary" in public
    # A dataclass without a docstring is given its signature as one.
    bare = [name for name, it in public.items() if not it.__doc__ or it.__doc__.startswith(f"{it.__name__}(")]
    assert sorted(bare) == []


@pytest.mark.parametrize("package", ["boolean", "studies"])
def test_the_docstrings_examples_run(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = pkgutil.walk_packages([str(ROOT / "lnf_lens" / package)], f"lnf_lens.{package}.")
    # The ablations' examples only illustrate: they show no output, and one needs the reader's own model.
    names = [module.name for module in found if not module.name.endswith("ablation")]
    results = [doctest.testmod(import_module(name), extraglobs={"ll": ll}) for name in names]
    assert sum(result.failed for result in results) == 0 and sum(result.attempted for result in results) > 0


def test_shapes_are_enforced():
    sample = Sample(np.arange(4))
    assert sample.interval(np.eye(4))[0].shape == (4,)
    with pytest.raises(TypeError, match="values is not"):
        sample.interval(np.eye(4, dtype=bool))
