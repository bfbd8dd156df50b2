"""Interventions by plain PyTorch hooks on the Hugging Face model, one unpadded prompt at a time.

Nothing here uses lnf_lens or TransformerLens.
"""

import re
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


def child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def first(output):
    return output[0] if isinstance(output, tuple) else output


class Oracle:
    def __init__(self, name, frame):
        self.model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        base = self.model.base_model
        self.blocks = child(getattr(base, "language_model", getattr(base, "decoder", base)), "h", "layers")
        self.heads = self.model.config.get_text_config().num_attention_heads
        self.rows = frame.to_dict("records")
        self.clean = cache(self._clean)

    def attention(self, layer):
        attention = child(self.blocks[layer], "attn", "self_attn", "attention")
        return getattr(attention, "attention", attention)

    def out_projection(self, layer):
        return child(self.attention(layer), "c_proj", "o_proj", "dense", "out_proj")

    def writer(self, layer, component):
        """The module whose output is added to the residual stream."""
        block = self.blocks[layer]
        if hasattr(block, "post_feedforward_layernorm"):
            return block.post_attention_layernorm if component == "attn" else block.post_feedforward_layernorm
        return self.attention(layer) if component == "attn" else child(block, "mlp", "fc2")

    def visit(self, component, layer, change):
        """Attach `change`, which edits a [pos, ...] activation in place."""

        def before(module, args):
            x = args[0].clone()
            change(x[0].view(x.shape[1], self.heads, -1) if component == "head" else x[0])
            return (x, *args[1:])

        def after(module, args, output):
            x = first(output)
            change(x.view(-1, x.shape[-1]))

        if component in ("head", "resid"):
            module = self.out_projection(layer) if component == "head" else self.blocks[layer]
            return module.register_forward_pre_hook(before)
        return self.writer(layer, component).register_forward_hook(after)

    def ids(self, text):
        return self.tokenizer(text)["input_ids"]

    def tokens_at(self, row, side, position):
        text = row[side]
        if position != "source":
            count = len(self.ids(text))
            return list(range(count)) if position == "all" else [count - 1 if position == "last" else position % count]
        words = row["source" if side == "prompt" else "counterfactual_source"]
        start = re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text).start()
        encoding = self.tokenizer(text)
        return sorted({encoding.char_to_token(at) for at in range(start, start + len(words))} - {None})

    @torch.no_grad()
    def _clean(self, text):
        seen, cache = {}, DynamicCache()
        with ExitStack() as stack:
            for key in ((c, layer) for c in ("head", "attn", "mlp", "resid") for layer in range(len(self.blocks))):
                stack.enter_context(self.visit(*key, lambda x, key=key: seen.update({key: x.clone()})))
            ids = torch.tensor([self.ids(text)])
            patterns = self.model.base_model(
                ids, output_attentions=True, past_key_values=cache, use_cache=True
            ).attentions
        for layer, pattern in enumerate(patterns):
            seen["pattern", layer], seen["v", layer] = pattern[0], cache.layers[layer].values[0]
        return seen

    def source_term(self, row, side, layer, head, position):
        seen = self.clean(row[side])
        source, v = self.tokens_at(row, side, "source"), seen["v", layer]
        weights = seen["pattern", layer][head][self.tokens_at(row, side, position)][:, source]
        return weights @ v[head // (self.heads // len(v)), source]

    def new_value(self, row, mode, component, layer, head, position, side="prompt"):
        def value(of_row, of_side):
            x = self.clean(of_row[of_side])[component, layer][self.tokens_at(of_row, of_side, position)]
            return x if head is None else x[:, head]

        def like_own(x):
            return x[[max(k, -len(x)) for k in range(-len(own), 0)]]

        own, other = value(row, side), "counterfactual" if side == "prompt" else "prompt"
        if mode == "zero":
            return 0 * own
        if mode == "mean":
            return torch.cat([value(each, side) for each in self.rows]).mean(0)
        if mode == "patch":
            return like_own(value(row, other))
        without = own - self.source_term(row, side, layer, head, position)
        return without if mode == "edge" else without + like_own(self.source_term(row, other, layer, head, position))

    @torch.no_grad()
    def metrics(self, row, settings=(), side="prompt"):
        """`settings` are (component, layer, head, tokens, new value)."""

        def setter(head, tokens, value):
            return lambda x: x.__setitem__(tokens if head is None else (tokens, head), value)

        def scored(ending):
            count, ids = len(self.ids(row[side])), self.ids(f"{row[side]} {ending.strip()}")
            logits = self.model(torch.tensor([ids[:-1]]), logits_to_keep=len(ids) - count).logits[0]
            chosen = (range(len(ids) - count), ids[count:])
            return (
                float(logits.log_softmax(-1)[chosen].sum()),
                float(logits[chosen][0]),
                logits.argmax(-1).tolist() == ids[count:],
            )

        with ExitStack() as stack:
            for component, layer, *rest in settings:
                stack.enter_context(self.visit(component, layer, setter(*rest)))
            logprob, logit, top = scored(row["answer"])
            difference = logprob - scored(row["foil"])[0] if "foil" in row else None
        right = top if difference is None else difference > 0
        return {
            "logprob": logprob,
            "prob": np.exp(logprob),
            "logit": logit,
            "logit_diff": difference,
            "accuracy": float(right),
        }

    def drop(self, row, metric, mode, component, layer, head, position):
        side, sign, mode = ("counterfactual", -1, "patch") if mode == "restore" else ("prompt", 1, mode)
        value = self.new_value(row, mode, component, layer, head, position, side)
        settings = [(component, layer, head, self.tokens_at(row, side, position), value)]
        return sign * (self.metrics(row, side=side)[metric] - self.metrics(row, settings, side)[metric])

    def drops(self, effects):
        """What `effects.drop` should be."""
        columns = ["metric", "mode", "component", "layer", "head", "position"]
        variants = [[variant.get(name) for name in columns] for variant in effects.variants.to_dict("records")]
        return np.array([[self.drop(row, *variant) for variant in variants] for row in self.rows])

    @torch.no_grad()
    def path_drop(self, row, sender, receiver, into, position):
        """Wang et al.'s passes: patch the sender with all else frozen, and hand the result to one input."""
        (component, layer, head), (top, receiving_head) = sender, receiver
        clean, ids = self.clean(row["prompt"]), torch.tensor([self.ids(row["prompt"])])
        projection, seen = getattr(self.attention(top), f"{into}_proj"), {}
        tokens, value = self.tokens_at(row, "prompt", position), self.new_value(row, "patch", *sender, position)
        frozen = [(part, between) for between in range(layer, top) for part in ("attn", "mlp")]
        with ExitStack() as stack:
            for key in frozen[1 if component == "head" else 2 :]:
                stack.enter_context(self.visit(*key, lambda x, key=key: x.copy_(clean[key])))
            index = tokens if head is None else (tokens, head)
            stack.enter_context(self.visit(component, layer, lambda x: x.__setitem__(index, value)))
            stack.enter_context(projection.register_forward_hook(lambda module, args, out: seen.update(input=out)))
            self.model(ids)
        with (
            projection.register_forward_hook(lambda *_: seen["input"]),
            self.visit("head", top, lambda z: seen.update(z=z.clone())),
        ):
            self.model(ids)
        settings = [("head", top, receiving_head, [ids.shape[1] - 1], seen["z"][-1, receiving_head])]
        return self.metrics(row)["logit_diff"] - self.metrics(row, settings)["logit_diff"]

    @torch.no_grad()
    def last_token_drops(self, row, edits):
        """The logit_diff drop of each (mode, layer, head), for one-token answers, on a copy of the last token each."""
        ids = self.ids(row["prompt"])
        answer, foil = (self.ids(f"{row['prompt']} {row[name]}")[len(ids) :] for name in ("answer", "foil"))
        assert len(answer) == len(foil) == 1
        values = [self.new_value(row, mode, "head", layer, head, "last") for mode, layer, head in edits]

        def edit(copy, head, module, args):
            args[0][copy, -1].view(self.heads, -1)[head] = values[copy][0]

        past = self.model.base_model(torch.tensor([ids[:-1]]), use_cache=True).past_key_values
        past.batch_repeat_interleave(len(edits) + 1)
        with ExitStack() as stack:
            for copy, (_, layer, head) in enumerate(edits):
                stack.enter_context(self.out_projection(layer).register_forward_pre_hook(partial(edit, copy, head)))
            logits = self.model(torch.tensor([ids[-1:]] * (len(edits) + 1)), past_key_values=past).logits[:, 0]
        differences = logits[:, answer[0]] - logits[:, foil[0]]
        return differences[-1] - differences[:-1]
