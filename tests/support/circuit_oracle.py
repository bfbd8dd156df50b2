"""Path estimates and circuits by plain PyTorch hooks on the Hugging Face model, one unpadded prompt at a time.

The model runs as usual, in float64, and hooks hand each receiver its own sum of all the earlier senders' writes.
Nothing here uses lnf_lens or TransformerLens.

A row is a dict with `prompt`, `counterfactual`, `answer`, `foil` and perhaps `noise`, which is added to the
counterfactual's embeddings. Each answer and each foil is a run of its own. What is given or returned by token has one
entry for each token of the prompt, and a last one for all the tokens of an ending that are fed.
"""

from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.oracle import child, first

# Under these names one projection makes q, k and v. GPT-NeoX keeps each head's three together.
FUSED = ("c_attn", "qkv_proj", "query_key_value")


def ungrouped(folder):
    """The same model, with a copy of its group's key and value weights for each query head."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float64)
    config, state = model.config, model.state_dict()
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", heads)
    if groups == heads:
        return model

    def repeated(weight):
        return weight.unflatten(0, (groups, -1)).repeat_interleave(heads // groups, 0).flatten(0, 1)

    for name, weight in state.items():
        if "qkv_proj" in name:
            size = len(weight) // (heads + 2 * groups)
            q, k, v = weight.split([heads * size, groups * size, groups * size])
            state[name] = torch.cat([q, repeated(k), repeated(v)])
        elif ".k_proj" in name or ".v_proj" in name or ("k_norm" in name and config.model_type in ("olmo2", "olmo3")):
            state[name] = repeated(weight)
    config.num_key_value_heads = heads
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float64
    )
    model.load_state_dict(state)
    return model


class Run:
    """One forward pass. It keeps `writes` by sender, `inputs` by receiver, `units` by kind and layer, and `logits`.

    `kept` maps a path to True or to a mask by token. Any other path carries its sender's write in the run `other`.
    """

    def __init__(self, oracle, ids, length, embed=None, kept=None, other=None):
        self.oracle, self.kept, self.other = oracle, kept, other
        self.entry_of_token = torch.arange(len(ids)).clamp(max=length)
        self.writes, self.streams, self.inputs, self.units = {}, {}, {}, {}
        base = oracle.model.base_model
        with ExitStack() as self.stack:
            self.before(oracle.blocks[0], partial(self.embedding, embed))
            for layer, block in enumerate(oracle.blocks):
                self.attach_attention(layer, block)
                self.attach_mlp(layer, block)
            self.before(child(base, "ln_f", "norm", "final_layer_norm"), lambda _: self.read("logits"))
            self.logits = oracle.model(torch.tensor([ids]), use_cache=False).logits[0, length - 1 :]

    def before(self, module, change):
        def hook(module, args):
            changed = change(args[0][0])
            return None if changed is None else (changed[None], *args[1:])

        self.stack.enter_context(module.register_forward_pre_hook(hook))

    def after(self, module, change):
        def hook(module, args, output):
            changed = change(first(output)[0])
            return None if changed is None else changed[None]

        self.stack.enter_context(module.register_forward_hook(hook))

    def embedding(self, embed, own):
        self.writes["embed"] = own if embed is None else embed(own)
        return self.writes["embed"]

    def read(self, receiver):
        def carried(sender):
            kept = self.kept is None or self.kept.get((sender, receiver), False)
            if isinstance(kept, bool):
                return (self if kept else self.other).writes[sender]
            return torch.where(kept[self.entry_of_token, None], self.writes[sender], self.other.writes[sender])

        senders = tuple(self.oracle.senders_of[receiver])
        if self.kept is not None or senders not in self.streams:
            self.streams[senders] = torch.stack([carried(sender) for sender in senders]).sum(0)
        # A copy has a gradient of its own.
        self.inputs[receiver] = self.streams[senders].clone()
        return self.inputs[receiver]

    def attach_attention(self, layer, block):
        attention = child(block, "attn", "self_attn", "attention")
        norm = getattr(block, "ln_1", None) or getattr(block, "input_layernorm", torch.nn.Identity())
        fused = [name for name in FUSED if hasattr(attention, name)]
        for name in fused or ["q_proj", "k_proj", "v_proj"]:
            letters = "qkv" if fused else name[0]
            receivers = [f"L{layer}H{head}.{letter}" for letter in letters for head in range(self.oracle.heads)]
            if name == "query_key_value":
                receivers = [f"L{layer}H{head}.{letter}" for head in range(self.oracle.heads) for letter in letters]
            projection = getattr(attention, name)
            self.after(projection, partial(self.project, norm, projection, receivers))
        out = child(attention, "c_proj", "o_proj", "dense")
        last_norm = block.post_attention_layernorm if hasattr(block, "post_feedforward_layernorm") else None
        self.before(out, partial(self.write_heads, layer, out, last_norm))
        self.after(last_norm or out, partial(self.check_heads, layer))

    def project(self, norm, projection, receivers, _):
        """The whole projection runs on each receiver's input, and the receiver's own slice of it is kept."""
        outputs = projection.forward(norm.forward(torch.stack([self.read(receiver) for receiver in receivers])))
        return torch.cat([output.chunk(len(receivers), -1)[k] for k, output in enumerate(outputs)], -1)

    def write_heads(self, layer, out, last_norm, z):
        heads = self.oracle.heads
        self.units["heads", layer] = z
        alone = z * torch.eye(heads).repeat_interleave(z.shape[1] // heads, 1)[:, None]
        bias = out.forward(torch.zeros_like(z))
        writes = out.forward(alone) - bias + bias / heads
        if last_norm is not None:
            eps = child(last_norm, "eps", "variance_epsilon")
            gain = last_norm.forward(torch.ones_like(bias)) * (1 + eps) ** 0.5
            writes = writes * gain / (writes.sum(0).square().mean(-1, keepdim=True) + eps).sqrt()
        self.writes |= {f"L{layer}H{head}": write for head, write in enumerate(writes)}

    def check_heads(self, layer, output):
        total = sum(self.writes[f"L{layer}H{head}"] for head in range(self.oracle.heads))
        assert torch.allclose(total, output, atol=1e-5)

    def attach_mlp(self, layer, block):
        if hasattr(block, "post_feedforward_layernorm"):
            start, end = getattr(block, "pre_feedforward_layernorm", block.mlp), block.post_feedforward_layernorm
        else:
            start, end = child(block, "ln_2", "post_attention_layernorm"), block.mlp
        self.before(start, lambda _: self.read(f"MLP{layer}"))
        if not hasattr(block.mlp, "experts"):
            down = child(block.mlp, "c_proj", "down_proj", "dense_4h_to_h")
            self.before(down, lambda neurons: self.units.setdefault(("neurons", layer), neurons))
        self.after(end, lambda write: self.writes.update({f"MLP{layer}": write}))

    def by_token(self, values):
        """[token, ...] to one entry for each of the prompt's tokens, and one for the fed tokens."""
        length = len(self.entry_of_token) - len(self.logits) + 1
        return values.new_zeros(length + 1, *values.shape[1:]).index_add(0, self.entry_of_token, values)


class CircuitOracle:
    def __init__(self, folder):
        self.model = ungrouped(folder).eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.blocks = child(self.model.base_model, "h", "layers")
        self.heads = self.model.config.num_attention_heads
        self.known = {}
        self.senders_of, earlier = {}, ["embed"]
        parallel = getattr(self.model.config, "use_parallel_residual", False)
        for layer in range(len(self.blocks)):
            heads = [f"L{layer}H{head}" for head in range(self.heads)]
            self.senders_of |= {f"{head}.{letter}": earlier for head in heads for letter in "qkv"}
            self.senders_of[f"MLP{layer}"] = earlier if parallel else earlier + heads
            earlier = [*earlier, *heads, f"MLP{layer}"]
        self.senders_of["logits"] = earlier
        self.paths = [(sender, receiver) for receiver, senders in self.senders_of.items() for sender in senders]

    def ids(self, text):
        return self.tokenizer(text)["input_ids"]

    def endings(self, row, column):
        """The tokens of each member of the answer or the foil."""
        members = row[column] if isinstance(row[column], list) else [row[column]]
        return [tuple(self.ids(f"{row['prompt']} {member}")[len(self.ids(row["prompt"])) :]) for member in members]

    def runs(self, row, side="prompt", options=lambda fed: {}):
        """A run for each sequence of fed tokens that the row's endings need."""
        ids = self.ids(row[side])
        feds = dict.fromkeys(ending[:-1] for column in ("answer", "foil") for ending in self.endings(row, column))
        return {fed: Run(self, [*ids, *fed], len(ids), **options(fed)) for fed in feds}

    def unedited(self, row):
        """The runs on the prompt, and on the counterfactual."""

        def add_noise(own):
            noise = row.get("noise", own[:0])
            return torch.cat([own[: len(noise)] + noise, own[len(noise) :]])

        key = repr(row)
        if key not in self.known or "noise" in row:
            self.known[key] = self.runs(row), self.runs(row, "counterfactual", lambda fed: {"embed": add_noise})
        return self.known[key]

    def scores(self, row, runs, clean):
        def logprob(column):
            each = [
                runs[ending[:-1]].logits.log_softmax(-1)[range(len(ending)), ending].sum()
                for ending in self.endings(row, column)
            ]
            return torch.stack(each).logsumexp(0)

        answer, foil = logprob("answer"), logprob("foil")
        logits, clean_logits = (next(iter(each.values())).logits[0] for each in (runs, clean))
        kl = (clean_logits.softmax(-1) * (clean_logits.log_softmax(-1) - logits.log_softmax(-1))).sum()
        return {
            "logprob": answer,
            "logit_diff": answer - foil,
            "prob_diff": answer.exp() - foil.exp(),
            "kl": kl,
            "logits": logits,
        }

    def circuits(self, row, circuits):
        """For each circuit, a dict of its metrics and its `logits` at the prompt's last token."""
        clean, other = self.unedited(row)

        def scored(kept):
            runs = self.runs(row, options=lambda fed: {"kept": kept, "other": other[fed]})
            return {name: value.numpy() for name, value in self.scores(row, runs, clean).items()}

        return [scored(kept) for kept in circuits]

    def estimates(self, row, steps, metrics):
        """By metric: `paths` as [token, path], `heads` as [token, layer, head], and so `neurons`."""
        clean, other = self.unedited(row)

        def between(share, fed):
            start, end = other[fed].writes["embed"], clean[fed].writes["embed"]
            return {"embed": lambda _: (start + share * (end - start)).requires_grad_()}

        totals = {metric: {"paths": 0, "heads": 0, "neurons": 0} for metric in metrics}
        for share in [1] if steps == 1 else [k / steps for k in range(steps)]:
            runs = self.runs(row, options=partial(between, share))
            scores = self.scores(row, runs, clean)
            for metric in metrics:
                score = -scores["kl"] if metric == "kl" else scores[metric]
                for fed, run in runs.items():
                    for kind, products in self.products(score, run, clean[fed], other[fed]).items():
                        totals[metric][kind] += run.by_token(products).numpy() / steps
        return totals

    def products(self, score, run, clean, other):
        """Each change from the counterfactual to the prompt, times the score's gradient in one run, by token."""
        taken = run.inputs | run.units
        found = torch.autograd.grad(score, list(taken.values()), retain_graph=True, materialize_grads=True)
        gradients = dict(zip(taken, found, strict=True))
        changes = {sender: clean.writes[sender] - other.writes[sender] for sender in self.senders_of["logits"]}

        def of_units(kind):
            keys = [(kind, layer) for layer in range(len(self.blocks))]
            return torch.stack([(clean.units[key] - other.units[key]) * gradients[key] for key in keys], 1)

        by_receiver = torch.stack([gradients[receiver] for receiver in self.senders_of], 1)
        every_pair = torch.einsum("trd,std->trs", by_receiver, torch.stack(list(changes.values())))
        is_path = torch.tensor([[sender in senders for sender in changes] for senders in self.senders_of.values()])
        return {
            "paths": every_pair[:, is_path],
            "heads": of_units("heads").unflatten(-1, (self.heads, -1)).sum(-1),
            "neurons": of_units("neurons"),
        }
