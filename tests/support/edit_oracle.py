"""Any edits, metrics and paths by plain PyTorch hooks on the Hugging Face model, one unpadded prompt at a time.

Nothing here uses lnf_lens or TransformerLens. An edit is (component, layer, change), and `change` works in place on a
[pos, ...] copy of the activation, so autograd follows it.
"""

from contextlib import ExitStack

import numpy as np
import torch

from support.oracle import Oracle, child, first


def setting(index, value):
    return lambda x: x.__setitem__(index, value)


def adding(index, value):
    return lambda x: x.__setitem__(index, x[index] + value)


def from_end(values, count):
    """The last `count` of a span's values. The first fills any places left."""
    return values[[max(place, -len(values)) for place in range(-count, 0)]]


class EditOracle(Oracle):
    def __init__(self, name, frame):
        super().__init__(name, frame)
        self.model.requires_grad_(False)
        config = self.model.config
        self.key_heads = getattr(config, "num_key_value_heads", self.heads)
        self.d_head = getattr(config, "head_dim", None) or config.hidden_size // self.heads

    def attach(self, component, layer, change):
        module, is_input, view = self._place(component, layer)

        def changed(activation):
            copy = activation.clone()
            change(view(copy[0]))
            return copy

        def before(module, args):
            return (changed(args[0]), *args[1:])

        def after(module, args, output):
            new = changed(first(output))
            return (new, *output[1:]) if isinstance(output, tuple) else new

        return module.register_forward_pre_hook(before) if is_input else module.register_forward_hook(after)

    def _place(self, component, layer):
        """A module, whether the activation is its input, and how to see that as [pos, ...]."""
        block = self.blocks[layer]
        if component in ("q", "k", "v"):
            return self._head_input(component, self.attention(layer))
        if component == "head":
            return self.out_projection(layer), True, self._in_heads
        if component == "neuron":
            return child(block.mlp, "c_proj", "down_proj", "dense_4h_to_h"), True, lambda x: x
        if component in ("resid", "resid_post"):
            return block, component == "resid", lambda x: x
        return self.writer(layer, component), False, lambda x: x

    def _in_heads(self, x):
        return x.unflatten(1, (-1, self.d_head))

    def _head_input(self, name, attention):
        which = "qkv".index(name)
        if hasattr(attention, "q_proj"):
            return getattr(attention, f"{name}_proj"), False, self._in_heads
        if hasattr(attention, "query_key_value"):
            return attention.query_key_value, False, lambda x: self._in_heads(x)[:, which::3]
        bounds = np.cumsum([0, self.heads, self.key_heads, self.key_heads])
        own = slice(bounds[which], bounds[which + 1])
        return child(attention, "c_attn", "qkv_proj"), False, lambda x: self._in_heads(x)[:, own]

    def logits(self, ids, edits=()):
        with ExitStack() as stack:
            for edit in edits:
                stack.enter_context(self.attach(*edit))
            return self.model(torch.tensor([ids]), use_cache=False).logits[0]

    def next_logits(self, row, edits=(), side="prompt"):
        return self.logits(self.ids(row[side]), edits)[-1]

    def read(self, row, component, layer, edits=(), side="prompt"):
        """[pos, ...], after the edits."""
        seen = []
        self.next_logits(row, [*edits, (component, layer, lambda x: seen.append(x.clone()))], side)
        return seen[0]

    def ending_ids(self, row, column, side="prompt"):
        members = row[column] if isinstance(row[column], list) else [row[column]]
        return [self.ids(f"{row[side]} {member}")[len(self.ids(row[side])) :] for member in members]

    def logprob(self, row, column, edits=(), side="prompt"):
        """Of a set, the log of its members' summed probability."""
        prompt, by_member = self.ids(row[side]), []
        for ending in self.ending_ids(row, column, side):
            logprobs = self.logits(prompt + ending[:-1], edits)[len(prompt) - 1 :].log_softmax(-1)
            by_member.append(logprobs[range(len(ending)), ending].sum())
        return torch.stack(by_member).logsumexp(0)

    def logit_diff(self, row, edits=(), side="prompt"):
        return self.logprob(row, "answer", edits, side) - self.logprob(row, "foil", edits, side)

    def scores(self, row, edits=(), side="prompt"):
        answer, foil = (self.logprob(row, column, edits, side) for column in ("answer", "foil"))
        return {
            "logprob": answer,
            "logit_diff": answer - foil,
            "prob_diff": answer.exp() - foil.exp(),
            "accuracy": (answer > foil).float(),
        }

    def kl(self, row, edits=(), side="prompt"):
        clean, edited = self.next_logits(row).log_softmax(-1), self.next_logits(row, edits, side).log_softmax(-1)
        return (clean.exp() * (clean - edited)).sum()

    def drop_of(self, row, edits, given=()):
        return float(self.logit_diff(row, given) - self.logit_diff(row, [*given, *edits]))

    def replacing(self, row, component, layer, unit, position, values, side="prompt"):
        """`values` are [token, ...] with every unit, and line up with the position's end."""
        tokens = self.tokens_at(row, side, position)
        values = from_end(values, len(tokens))
        if unit is None:
            return component, layer, setting(tokens, values)
        return component, layer, setting((tokens, unit), values[:, unit])

    def zeroing(self, row, component, layer, unit, position="last", side="prompt"):
        tokens = self.tokens_at(row, side, position)
        return component, layer, setting(tokens if unit is None else (tokens, unit), 0)

    def span(self, row, component, layer, position, edits=(), side="prompt"):
        return self.read(row, component, layer, edits, side)[self.tokens_at(row, side, position)]

    def patching(self, row, component, layer, unit, position="last", side="prompt", other_edits=()):
        other = "counterfactual" if side == "prompt" else "prompt"
        values = self.span(row, component, layer, position, other_edits, other)
        return self.replacing(row, component, layer, unit, position, values, side)

    def mean(self, rows, component, layer, position, per_position=False, given=lambda row: ()):
        spans = [self.span(row, component, layer, position, given(row)) for row in rows]
        if not per_position:
            return torch.cat(spans).mean(0, keepdim=True)
        places = range(max(map(len, spans)), 0, -1)
        return torch.stack([torch.stack([span[-k] for span in spans if len(span) >= k]).mean(0) for k in places])

    def path_edits(self, row, paths, position="last", given=lambda side: []):
        """`paths` pairs each receiver (input, layer, head), lowest first, with its senders (component, layer, head)."""
        edits = list(given("prompt"))
        tokens = self.tokens_at(row, "prompt", position)
        for (name, layer, head), senders in paths:
            change = self._stream_change(row, senders, position, edits, given("counterfactual"))
            shift = adding(tokens, change[tokens])
            if name == "logits":
                edits.append(("resid_post", len(self.blocks) - 1, shift))
            elif name == "mlp":
                entry = "resid" if getattr(self.model.config, "use_parallel_residual", False) else "attn"
                output = self.span(row, "mlp", layer, position, [*edits, (entry, layer, shift)])
                edits.append(self.replacing(row, "mlp", layer, None, position, output))
            else:
                projected = self.span(row, name, layer, position, [*edits, ("resid", layer, shift)])
                altered = self.replacing(row, name, layer, None, position, projected)
                z = self.span(row, "head", layer, "last", [*edits, altered])
                edits.append(self.replacing(row, "head", layer, head, "last", z))
        return edits

    def _stream_change(self, row, senders, position, edits, other_edits):
        patches = {}
        for component, layer, head in senders:
            writer = "attn" if component == "head" else component
            patch = self.patching(row, component, layer, head, position, other_edits=other_edits)
            patches.setdefault((writer, layer), []).append(patch)
        return sum(
            self.read(row, *writer, [*edits, *patch]) - self.read(row, *writer, edits)
            for writer, patch in patches.items()
        )

    def final_norm(self):
        return child(self.model.base_model, "ln_f", "norm", "final_layer_norm")


def assert_equal(effects, expected, least=1e-3, atol=2e-4):
    """`expected` is [example, variant], and no variant's effect may be empty."""
    expected = np.asarray(expected, float)
    assert effects.path == "fast"
    assert (np.abs(expected).max(0) > least).all(), np.abs(expected).max(0)
    np.testing.assert_allclose(effects.drop, expected, atol=atol)
