"""The model, data and first sweep that the study's parts share."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens import limits
from lnf_lens.choices import PREFIXES, STYLES, TASKS
from lnf_lens.engine.clean import SharedPasses, sharing_clean_passes
from lnf_lens.engine.parts import Head, check_layers
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.interventions.edges import EdgeTable, edge_table
from lnf_lens.interventions.generate import continuations
from lnf_lens.interventions.modes import Layers
from lnf_lens.jobs.job import Job
from lnf_lens.language.grammar import find_tensed_verb
from lnf_lens.language.sentences import Clause, Pair
from lnf_lens.language.tasks import Example, Sentences, Task
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts

METRICS = ("logit_diff", "logprob")
LEAST_VERBS = 4


class Setting:
    def __init__(
        self,
        model: Model,
        task: str = TASKS[0],
        examples: int = 100,
        *,
        style: str = STYLES[0],
        prefix: str = PREFIXES[0],
        sentences: Sentences = None,
        layers: Layers = None,
        seed: int = 0,
        job: Job | None = None,
    ) -> None:
        """`prefix="generated"` cuts the model's own paraphrase before its tensed verb, in place of the fixed prefix.

        `layers` limits the sweeps. The probes use four times `examples`, and steering at most 40.
        """
        check_choice("prefix", prefix, PREFIXES)
        check_range("examples", examples, 2 * LEAST_VERBS, limits.TENSE_EXAMPLES)
        self.model, self.task, self.prefix, self.seed, self.job = model, Task(task, style), prefix, seed, job or Job()
        self.adapter, self.sentences, self.size = adapt(model), sentences, examples
        self.layers = check_layers(self.adapter, layers)
        self.examples, self.unusable_pairs = self.task.examples(examples, seed, sentences)
        if (verbs := len({pair.source.lemma for pair, _ in self.examples})) < LEAST_VERBS:
            raise LensError(f"the study splits by verb, so it needs {LEAST_VERBS} verbs; these sentences have {verbs}")
        self.fixed_prompts = self.task.prompts(model, self.examples)
        self._clean_passes: SharedPasses = {}

    def sharing(self) -> AbstractContextManager[None]:
        """Sweeps of `prompts` inside this use one clean pass."""
        return sharing_clean_passes(self._clean_passes)

    def identity(self) -> dict[str, Any]:
        """All that the results depend on, by which a saved run is recognised."""
        options = {"task": self.task.name, "style": self.task.style, "prefix": self.prefix, "layers": self.layers}
        data = {"examples": self.size, "seed": self.seed, "data": self.fixed_prompts.fingerprint()}
        return options | data | adapt(self.model).identity()

    def paraphrases(self, examples: list[Example], open_prompts: Prompts, hooks: Any = ()) -> pd.DataFrame:
        """The model's own paraphrase of each example, and the tense that we find in it."""
        tokens = 6 + max(len(self.model.tokenizer.tokenize(pair.paraphrase.text(tense))) for pair, tense in examples)
        rows = []
        for (pair, tense), text in zip(examples, continuations(self.model, open_prompts, tokens, hooks), strict=True):
            line = text.strip().partition("\n")[0]
            verb = find_tensed_verb(line, pair.source.lemma)
            if verb is None:
                outcome = "no tensed verb found" if line else "nothing generated"
            else:
                outcome = "kept" if verb.tense == tense else "changed"
            copied = line.strip('"') == pair.source.text(tense)
            rows.append((pair.source.text(tense), tense, pair.source.lemma, line, outcome, copied))
        return pd.DataFrame(rows, columns=["sentence", "tense", "verb", "paraphrase", "outcome", "copied"])

    @cached_property
    def generated(self) -> pd.DataFrame:
        """The model's own paraphrase of every example, with no edit."""
        return self.paraphrases(self.examples, self.task.prompts(self.model, self.examples, "start"))

    @cached_property
    def studied_examples(self) -> list[Example]:
        """The examples whose verb is studied. With generated prefixes, those where the model wrote a tensed verb."""
        if self.prefix == "fixed":
            return self.examples
        examples = []
        for (pair, tense), text in zip(self.examples, self.generated["paraphrase"], strict=True):
            if (verb := find_tensed_verb(text, pair.source.lemma)) and verb.start:
                forms = (verb.word, verb.in_other_tense) if verb.tense == "past" else (verb.in_other_tense, verb.word)
                examples.append(
                    (Pair(pair.source, Clause(text[: verb.start], forms, text[verb.start + len(verb.word) :])), tense)
                )
        if len({pair.source.lemma for pair, _ in examples}) < LEAST_VERBS:
            raise LensError(f"only {len(examples)} of the model's paraphrases have a tensed verb; use the fixed prefix")
        return examples

    @cached_property
    def prompts(self) -> Prompts:
        """The studied examples as prompts that stop before the paraphrase's verb."""
        if self.prefix == "fixed":
            return self.fixed_prompts
        prompts = self.task.prompts(self.model, self.studied_examples)
        # The halves of a pair stay one unit even where the model paraphrased them differently.
        groups = pd.factorize(pd.Series([pair.source.text("past") for pair, _ in self.studied_examples]))[0]
        return replace(prompts, columns=labels(prompts).assign(group=groups))

    @cached_property
    def edges(self) -> EdgeTable:
        """Every head in every mode, in one pass."""
        with self.sharing():
            return edge_table(
                self.model, self.prompts, METRICS, layers=self.layers, also=("mean", "patch"), job=self.job
            )

    @property
    def writer(self) -> Head:
        """The head whose opposite-tense patch does most."""
        return self.edges.heads[int(np.argmax(self.edges.drops("patch").mean(0)))]


def labels(prompts: Prompts) -> pd.DataFrame:
    """Each tense prompt's group, tense, verb, regularity, number, voice and sentence."""
    assert prompts.columns is not None
    return prompts.columns
