"""The terms that reports use, in words that need no other term of art than the ones above them."""

import re
from typing import NamedTuple


class Term(NamedTuple):
    """`pattern` finds it in a text, in any letter case."""

    name: str
    pattern: str
    meaning: str


TERMS = (
    Term(
        "[low, high]",
        r"\d%? \[[-−\d]|95% low",
        "a 95% interval, drawn as a whisker. It doesn't allow for testing many parts, "
        "so one that excludes 0 can still be unsure.",
    ),
    Term("L8H6, MLP3", r"\bL\d+H\d|\bMLP\d", "head 6 of layer 8, and the MLP of layer 3. All count from 0."),
    Term("x1, x2", r"\bx[12]\b", "the input bits. ^ is exclusive or, & is and, | is or, and ~ is not."),
    Term(
        "seed",
        r"\bseeds?\b.*\bsolve|\bsolve.*\bseeds?\b",
        "one random start of training. It is solved if its model gets every input right.",
    ),
    Term("margin", r"\bmargin\b", "how far the score is on the right side of 0, on the worst input."),
    Term("H*", r"H\*", "the fewest heads with which a one-layer model can compute the function."),
    Term(
        "recipe",
        r"\b(default|published) recipe",
        "how a model is started and trained: ours (default), or the xorformer project's (published).",
    ),
    Term(
        "normal form, LNF",
        r"normal form|\bLNF\b",
        "the exact formula (A·x + b)/(C·x + d) for what a head adds to the score on the input x. The model says 1 "
        "where the score is positive.",
    ),
    Term(
        "control",
        r"\bcontrols?\b.*\b(recipe|heads)|recipe.*\bcontrols?\b",
        "a model with untrained attention, whose values are fitted so that it computes the function too.",
    ),
    Term(
        "gate, decision list",
        r"\bgates?\b|decision list",
        "a head that switches: to one value if any of some bits is active, or to that of the strongest active bit.",
    ),
    Term(
        "veto",
        r"\bveto",
        "a head vetoes the inputs, such as 11, on which it alone pushes the model off its usual answer.",
    ),
    Term(
        "curvature, slope",
        r"curvature",
        "how much a head's output depends on both bits together, and on one bit alone.",
    ),
    Term("hooks", r"\bhooks\b", "edits made inside the real model while it runs."),
    Term(
        "fast sweep",
        r"fast sweep",
        "it recomputes only what an edit can change, and is checked against whole forward passes.",
    ),
    Term("restoring", r"\brestor", "running the twin prompt, with one part's output taken from the prompt itself."),
    Term("knockout", r"knockout", "removing what a head takes in from one token."),
    Term("rotated coordinates", r"rotated coordinate", "the same activations along random axes."),
    Term("same-verb task", r"same.verb task", "prompts whose paraphrase repeats the source's verb, in the same voice."),
    Term("foil", r"\bfoils?\b", "the wrong answer that the right one is compared with."),
    Term(
        "logit_diff, logit difference",
        r"logit.diff",
        "the right answer's log-probability less the wrong one's. Above 0, the model prefers the right one.",
    ),
    Term("logprob", r"\blogprob\b", "the right answer's log-probability."),
    Term("prob_diff", r"\bprob.diff\b", "the right answer's probability less the wrong one's."),
    Term("counterfactual", r"counterfactual", "a prompt's twin, changed so that the other answer is right."),
    Term(
        "drop",
        r"\bdrops?\b",
        "the score without an edit, less the score with it. It is positive where the edited part supported the answer.",
    ),
    Term(
        "zero ablation",
        r"\bzero(ing|.abla|,)|^zero$",
        "setting a part's output to 0. It also removes what the part writes on every prompt alike.",
    ),
    Term("mean ablation", r"\bmean.abla|^mean$", "replacing a part's output by its mean over the prompts."),
    Term(
        "patch",
        r"\bpatch",
        "giving a part the output that it has on the prompt's twin, in which the other answer is right.",
    ),
    Term(
        "needed",
        r"\bneeded heads?|heads? (is|are) needed|\(needed\)",
        "replacing this head alone by its mean gets some input wrong. The others are spare, or redundant.",
    ),
    Term("residual stream", r"\bstream\b|\bresid\b", "the vector at each token that every layer reads and adds to."),
    Term(
        "edge",
        r"\bedges?\b",
        "what a head takes in from some tokens: here the source verb, or the words marked source.",
    ),
    Term(
        "Edge/Full",
        r"edge/full",
        "the drop from cutting that edge, over the drop from zeroing the whole head. Near 1, the head acts through "
        "the edge. Above 1, the rest of its output works against it.",
    ),
    Term(
        "frac_norm",
        r"frac.norm",
        "the length of what the head writes through that edge, over the length of all that it writes.",
    ),
    Term(
        "source",
        r"source verb|source's tense",
        "the sentence that the model is asked to paraphrase. In a figure, its verb.",
    ),
    Term(
        "fixed prefix", r"fixed prefix", "the paraphrase's first words, which we supply, so that the verb comes next."
    ),
    Term("pre_verb_gen", r"pre.verb.gen", "the prompt's last token, just before the paraphrase's verb."),
    Term("src_verb_tok", r"src.verb.tok", "the source's verb."),
    Term("after_src_verb", r"after.src.verb", "the tokens between the source's verb and the prompt's last."),
    Term(
        "whole effect, gap",
        r"whole effect|\bgap\b",
        "how far the score drops when the whole prompt is swapped for its twin.",
    ),
    Term("writer", r"\bwriter\b", "the head whose patch does most, if that is at least a tenth of the whole effect."),
    Term(
        "dissociation",
        r"dissociation",
        "the head that attends most to the source verb is not the one that matters most.",
    ),
    Term("held out", r"held.out", "kept aside while the thing tested was found or fitted."),
    Term(
        "path",
        r"\bpaths\b",
        "the link from what one part writes to what a later part reads: a head's query (q), key (k) or value (v), an "
        "MLP, or the logits.",
    ),
    Term("kl", r"(?-i:\bkl\b)", "how far an edit moves the model's prediction of the next token, in nats."),
    Term(
        "KL explained",
        r"(?-i:\bKL\b)",
        "KL measures how far apart two predictions of the next token are. A circuit explains 100% if it predicts "
        "just as the whole model does, and 0% if as on the twin prompt.",
    ),
    Term(
        "induction score",
        r"induction",
        "a head's attention to the token that followed an earlier copy of the current one.",
    ),
    Term(
        "probe",
        r"\ba probe\b|\bthe probes\b",
        "a linear classifier trained on the model's activations. It shows what can be read there, and not what the "
        "model uses.",
    ),
    Term(
        "add, flip, erase",
        r"\b(add|flip|erase) ×",
        "move the activation along the tense direction by the gap between the tenses; mirror it to the other tense; "
        "or put it midway. ×2 goes twice as far.",
    ),
    Term("logit lens", r"logit lens", "the prediction that the model would make if it stopped after this layer."),
    Term(
        "direct effect",
        r"direct effect",
        "what a part adds to the score by its own output, and not through later parts.",
    ),
    Term(
        "AUROC", r"AUROC", "the chance that a needed head ranks above a spare one. 0.5 is guessing, and 1 is perfect."
    ),
    Term(
        "class",
        r"\bclasses\b",
        "the functions that differ by permuted inputs, all inputs negated, or the output negated. They need as many "
        "heads.",
    ),
    Term(
        "adjusted p",
        r"adjusted p\b",
        "the chance of so clear an effect anywhere among all the parts tested, if none had any.",
    ),
)


class Glossary:
    """Gives each term once, to the first texts that use it."""

    def __init__(self) -> None:
        self._unexplained = list(TERMS)

    def new_in(self, texts: list[str]) -> list[Term]:
        whole = "\n".join(texts)
        found = [term for term in self._unexplained if re.search(term.pattern, whole, re.IGNORECASE | re.MULTILINE)]
        self._unexplained = [term for term in self._unexplained if term not in found]
        return found
