"""Users' own hooks, made to act as their names say, and watched so that none can silently miss."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lnf_lens.engine.additive import is_additive
from lnf_lens.engine.sites import HEAD
from lnf_lens.engine.write_hooks import OurHook
from lnf_lens.engine.writes import check_fired
from lnf_lens.errors import LensError
from lnf_lens.models.adapter import Adapter, Hook

_MIDDLE = re.compile(r"blocks\.(\d+)\.hook_resid_mid")
_ATTENTION_WEIGHTS = re.compile(r"blocks\.(\d+)\.attn\.hook_(pattern|attn_scores)")


class OwnHooks:
    """`hooks` is the list to attach. After the forward passes, `check` raises if one of them could not act.

    The user's hooks see the `width` columns of the prompts, and not the answers' tokens that are fed after them.
    """

    def __init__(self, adapter: Adapter, given: Sequence[Hook], width: int) -> None:
        self._adapter, self._width, self._fed = adapter, width, 0
        self._fired: list[str] = []
        named = [(name, function) for wanted, function in given for name in self._names(wanted)]
        self._expected = [name for name, _ in named]
        count_fed: Hook = (adapter.token_hook, self._count_fed)
        self.hooks: list[Hook] = [count_fed]
        for name, given_function in named:
            function: Callable[..., Any] = given_function
            if not isinstance(given_function, OurHook):
                function = partial(self._on_the_prompt, name, given_function)
            if self._misses_the_stream(name):
                # A change to the stream must reach the block's output before any other hook sees that.
                edit, carry = self._on_the_stream(name, function)
                self.hooks = [carry, *self.hooks, edit]
            else:
                self.hooks.append((name, function))
            self._watch(name)
            if match := _ATTENTION_WEIGHTS.fullmatch(name):
                self._watch(HEAD.hook_name(adapter, int(match[1])))

    def check(self) -> None:
        check_fired(self._expected, self._fired)

    def _names(self, wanted: str | Callable[[str], bool]) -> list[str]:
        names = self._adapter.hook_names(wanted) if callable(wanted) else [wanted]
        if not names:
            raise LensError("a hook's name filter matches no hook of this model")
        return names

    def _count_fed(self, activation: Tensor, hook: Any) -> None:
        self._fed = activation.shape[1] - self._width

    def _on_the_prompt(self, name: str, function: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor | None:
        if not self._fed:
            return function(activation, hook=hook)
        index = [slice(None)] * activation.ndim
        for axis in self._position_axes(name, activation):
            index[axis] = slice(-self._fed)
        edited = activation.clone()
        returned = function(edited[tuple(index)], hook=hook)
        if returned is not None:
            edited[tuple(index)] = returned
        return edited

    def _position_axes(self, name: str, activation: Tensor) -> tuple[int, ...]:
        if _ATTENTION_WEIGHTS.fullmatch(name):
            return 2, 3
        # The bridge's rotated queries and keys have their heads first.
        heads_first = "hook_rot_" in name and self._adapter.token_hook != "hook_embed"
        return (2,) if heads_first and activation.ndim == 4 else (1,)

    def _watch(self, name: str) -> None:
        self.hooks.append((name, lambda activation, hook: self._fired.append(name)))

    def _misses_the_stream(self, name: str) -> bool:
        """On the bridge, `hook_resid_mid` is another name for the input of the MLP's branch."""
        return bool(_MIDDLE.fullmatch(name)) and self._adapter.hook_point(name).name != name

    def _on_the_stream(self, name: str, function: Callable[..., Any]) -> list[Hook]:
        """The MLP reads the edited stream, and the same change is added to the block's output."""
        if self._adapter.why_not_packed() or not is_additive(self._adapter):
            raise LensError(f"in this model {name} may reach only the MLP's input; edit hook_attn_out instead")
        changes: list[Tensor] = []

        def edit(resid: Tensor, hook: Any) -> Tensor:
            # An edit in place would reach the stream too, and so count twice.
            copy = resid.clone()
            returned = function(copy, hook=hook)
            edited = copy if returned is None else returned
            changes.append(edited - resid)
            return edited

        def carry(resid: Tensor, hook: Any) -> Tensor:
            return resid + changes.pop()

        return [(name, edit), (name.replace("resid_mid", "resid_post"), carry)]
