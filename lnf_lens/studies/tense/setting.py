"""The model, data and first sweep that the study's parts share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lnf_lens import limits
from lnf_lens.choices import PREFIXES, STYLES, TASKS
from lnf_lens.engine.clean import SharedPasses, sharing_clean_passes
from lnf_lens.engine.engine import Engine
from lnf_lens.engine.fingerprint import fingerprint
from lnf_lens.engine.metrics import NAMED
from lnf_lens.engine.parts import check_layers
from lnf_lens.errors import LensError, check_choice, check_range
from lnf_lens.interventions.edges import EdgeTable, edge_table
from lnf_lens.interventions.generate import continuations
from lnf_lens.interventions.modes import Layers
from lnf_lens.jobs.job import Job
from lnf_lens.language.grammar import TENSES
from lnf_lens.language.paraphrases import PARAPHRASES, outcome, tensed_verb
from lnf_lens.language.sentences import Clause
from lnf_lens.language.tasks import Example, Sentences, Task, drawn_for_one_length, labels, of_one_length
from lnf_lens.models.adapt import adapt
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts
from lnf_lens.statistics import estimate

LEAST_VERBS = 4
# The parts that try several things at each layer take this many, evenly spread, unless the user chose the layers.
_SPREAD_LAYERS = 6


class TooFewVerbs(LensError):
    """A part can't use these sentences."""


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

        `layers` limits the sweeps. The probes use four times `examples`, and steering at most 40. Only `run` uses a
        `job` that has a folder.
        """
        check_choice("prefix", prefix, PREFIXES)
        check_range("examples", examples, 2 * LEAST_VERBS, limits.TENSE_EXAMPLES)
        self.model, self.prefix, self.seed, self.job = model, prefix, seed, job or Job()
        self.sentences_file = str(sentences) if isinstance(sentences, str | Path) else None
        self._is_running = False
        self.adapter, self.task, self.size = adapt(model), Task.of(task, style, seed, sentences), examples
        self.layers = sorted(check_layers(self.adapter, layers))
        self.examples = self.task.examples(examples)
        self._check_verbs()
        self.fixed_prompts = self.task.prompts(model, self.examples)
        self._clean_passes: SharedPasses = {}

    def _check_verbs(self) -> None:
        drawn = len({pair.verb for pair, _ in self.examples})
        if drawn >= LEAST_VERBS or self.task.corpus is None:
            return
        need = f"the study splits by verb, so it needs {LEAST_VERBS} verbs"
        in_all = len({pair.verb for pair in self.task.corpus.pairs})
        if in_all < LEAST_VERBS:
            raise LensError(f"{need}; these sentences have {in_all}")
        raise LensError(f"{need}; the {self.size} examples drawn have {drawn} of your {in_all}, so ask for more")

    @property
    def has_own_sentences(self) -> bool:
        """Whether the sentences are the user's."""
        return self.task.corpus is not None

    @property
    def spread_layers(self) -> list[int]:
        """The layers that the user chose, or six that are spread over the model."""
        if len(self.layers) < self.adapter.n_layers:
            return self.layers
        return np.unique(np.linspace(0, len(self.layers), _SPREAD_LAYERS, endpoint=False).astype(int)).tolist()

    @property
    def among_layers(self) -> str:
        """Words that limit a finding to the layers swept, such as " in layers 2, 3". Empty if all of them were."""
        if len(self.layers) == self.adapter.n_layers:
            return ""
        return f" in {'layer' if len(self.layers) == 1 else 'layers'} {', '.join(map(str, self.layers))}"

    def sharing(self) -> AbstractContextManager[None]:
        """Sweeps of `prompts` inside this use one clean pass."""
        return sharing_clean_passes(self._clean_passes)

    @property
    def sweep_job(self) -> Job:
        """A folder holds one run. A sweep outside `running` would be refused there or, with overwrite, replace it."""
        return self.job if self._is_running or self.job.folder is None else Job()

    @contextmanager
    def running(self, parts: list[str]) -> Iterator[None]:
        """Inside this, `job` holds its folder for a run of these parts."""
        self._is_running = True
        try:
            with self.job.running("tense", lambda: self.identity() | {"parts": parts}):
                yield
        finally:
            self._is_running = False

    def identity(self) -> dict[str, Any]:
        """All that the results depend on, by which a saved run is recognised."""
        options = {"task": self.task.name, "style": self.task.style, "prefix": self.prefix, "layers": self.layers}
        data = {"examples": self.size, "seed": self.seed, "data": self.fixed_prompts.fingerprint()}
        if self.task.corpus:
            # Some parts draw more of the sentences than the fixed prompts hold.
            data["sentences"] = fingerprint(self.task.corpus.pairs, self.task.corpus.counts_sentence())
        return options | data | adapt(self.model).identity()

    def paraphrases(self, examples: list[Example], open_prompts: Prompts, hooks: Any = ()) -> pd.DataFrame:
        """What the model writes after each example, and its `outcome`: a paraphrase's tense, or what else it is."""
        sentences = (clause.text(tense) for pair, tense in examples for clause in (pair.source, pair.paraphrase))
        tokens = 6 + max(len(self.model.tokenizer.tokenize(sentence)) for sentence in sentences)
        rows = []
        for (pair, tense), text in zip(examples, continuations(self.model, open_prompts, tokens, hooks), strict=True):
            line = text.strip().partition("\n")[0]
            rows.append((pair.source.text(tense), tense, pair.verb, line, outcome(line, pair, tense)))
        table = pd.DataFrame(rows, columns=["sentence", "tense", "verb", "paraphrase", "outcome"])
        return table.assign(copied=table["outcome"].str.startswith("copy"))

    @cached_property
    def generated(self) -> pd.DataFrame:
        """The model's own paraphrase of every example, with no edit."""
        return self.paraphrases(self.examples, self.task.prompts(self.model, self.examples, "start"))

    @cached_property
    def studied_examples(self) -> list[Example]:
        """The examples whose verb is studied. With generated prefixes, those that the model did paraphrase."""
        if self.prefix == "fixed":
            return self.examples
        examples = []
        for (pair, tense), row in zip(self.examples, self.generated.itertuples(), strict=True):
            text = str(row.paraphrase)
            verb = tensed_verb(text, pair) if row.outcome in PARAPHRASES else None
            if verb and verb.start:
                forms = (verb.word, verb.in_other_tense) if verb.tense == "past" else (verb.in_other_tense, verb.word)
                ending = text[verb.start + len(verb.word) :]
                examples.append((replace(pair, paraphrase=Clause(text[: verb.start], forms, (ending, ending))), tense))
        if len({pair.verb for pair, _ in examples}) < LEAST_VERBS:
            raise LensError(
                f"only {len(examples)} of the model's {len(self.examples)} continuations are paraphrases with a tensed "
                f"verb ({counted(self.generated['outcome'])}); use the fixed prefix"
            )
        return examples

    @cached_property
    def prompts(self) -> Prompts:
        """The studied examples as prompts that stop before the paraphrase's verb."""
        return self.fixed_prompts if self.prefix == "fixed" else self._prompts_of(self.studied_examples)

    @cached_property
    def balanced_prompts(self) -> Prompts:
        """Each studied pair in both tenses, in which what the model prefers whatever the source cancels."""
        pairs = dict.fromkeys(pair for pair, _ in self.studied_examples)
        return self._prompts_of([(pair, tense) for pair in pairs for tense in TENSES])

    def _prompts_of(self, examples: list[Example]) -> Prompts:
        prompts = self.task.prompts(self.model, examples)
        # The halves of a pair stay one unit even where the model paraphrased them differently.
        groups = pd.factorize(pd.Series([pair.source.text("past") for pair, _ in examples]))[0]
        return replace(prompts, columns=labels(prompts).assign(group=groups))

    @cached_property
    def even_prompts(self) -> Prompts:
        """Prompts whose two tenses have as many tokens, for the parts `route` and `feature`."""
        if self.prefix == "fixed":
            return self.even(drawn_for_one_length(self.model, self.task, self.size))
        return self.even(self.balanced_prompts)

    def even(self, prompts: Prompts) -> Prompts:
        """Up to the study's count of examples, among those that have as many tokens as their counterfactuals."""
        rows = of_one_length(prompts)[: self.size]
        if (verbs := labels(prompts)["verb"].iloc[rows].nunique()) < LEAST_VERBS:
            raise TooFewVerbs(
                f"it needs examples with as many tokens in both forms for {LEAST_VERBS} verbs, and those drawn have "
                f"them for {verbs}"
            )
        return prompts.take(rows)

    @cached_property
    def edges(self) -> EdgeTable:
        """Every head in every mode, in one pass."""
        with self.sharing():
            return edge_table(
                self.model, self.prompts, "logit_diff", layers=self.layers, also=("mean", "patch"), job=self.sweep_job
            )

    def gap(self, prompts: Prompts) -> tuple[float, float, float]:
        """The whole effect, with its interval: how far logit_diff drops from the prompts to their counterfactuals."""
        with self.sharing():
            measured = Engine(self.model, prompts, job=self.sweep_job).measure(
                [], [NAMED["logit_diff"]], with_counterfactual=True
            )
        assert measured.counterfactual is not None
        return estimate(measured.clean["logit_diff"] - measured.counterfactual["logit_diff"], labels(prompts)["group"])


def shared_word_findings(place: str, words: pd.Series, verbs: pd.Series) -> list[str]:
    """Where the tense is on an auxiliary, the word that shows it was trained on, whichever verbs are held out."""
    is_shared = verbs.groupby(words).transform("nunique") > 1
    if not is_shared.any():
        return []
    return [
        f"In {is_shared.mean():.0%} of the examples, {place} is a word that goes with other verbs too, such as "
        f"{words[is_shared].mode()[0]!r}. Holding verbs out does not hide that word."
    ]


def counted(outcomes: pd.Series) -> str:
    """As in "copy: 80, other text: 3"."""
    return ", ".join(f"{name}: {count}" for name, count in outcomes.value_counts().items()) or "none"
