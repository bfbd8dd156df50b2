"""Number and voice, as tasks like that of tense: one word of the source decides how the paraphrase goes on.

    number   The nurse carried the box / boxes.    →  It / They
    voice    The nurse was chasing / chased.       →  The nurse kept / got

A `Pair` has two versions, which are these in place of the past and the present.
"""

from dataclasses import replace

import numpy as np

from lnf_lens.language import lexicon
from lnf_lens.language.grammar import TENSES, inflect
from lnf_lens.language.sentences import Clause, Pair
from lnf_lens.language.tasks import Task, labels
from lnf_lens.models.adapter import Model
from lnf_lens.prompts.prompts import Prompts

VALUES = {"tense": TENSES, "number": ("singular", "plural"), "voice": ("active", "passive")}


def _number_pair(lemma: str, agent: str, patient: str) -> Pair:
    source = Clause(f"The {agent} {inflect(lemma, 'VBD')} the ", (patient, inflect(patient, "NNS")), (".", "."))
    rest = f"{inflect(lemma, 'VBN')} by the {agent}."
    return Pair(source, Clause("", ("It", "They"), (f" was {rest}", f" were {rest}")), patient)


def _voice_pair(lemma: str, person: str) -> Pair:
    source = Clause(f"The {person} was ", (inflect(lemma, "VBG"), inflect(lemma, "VBN")), (".", "."))
    active, passive = source.forms
    return Pair(source, Clause(f"The {person} ", ("kept", "got"), (f" {active}.", f" {passive}.")), lemma)


def feature_prompts(model: Model, feature: str, seed: int = 0) -> Prompts:
    """Few-shot minimal pairs in "number" or "voice", of which no two have the same changing word.

    They have the tense prompts' positions, with the changing word for the verb. That word is in the column `verb`, and
    the example's value in a column named after the feature.
    """
    random = np.random.default_rng(seed)

    def someone() -> str:
        return str(random.choice(lexicon.SUBJECTS))

    if feature == "number":
        shown = zip(lexicon.EXAMPLE_VERBS, lexicon.EXAMPLE_SUBJECTS, strict=True)
        worked = [_number_pair(lemma, agent, patient) for (lemma, patient), agent in shown]
        pairs = [_number_pair(lemma, someone(), patient) for lemma, patient in lexicon.VERBS]
    else:
        worked = list(map(_voice_pair, lexicon.EXAMPLE_PERSON_VERBS, lexicon.EXAMPLE_SUBJECTS, strict=False))
        pairs = [_voice_pair(lemma, someone()) for lemma in lexicon.PERSON_VERBS]
    distinct = list({pair.verb: pair for pair in pairs if len(set(pair.source.forms)) == 2}.values())
    drawn = [(distinct[k], version) for k in random.permutation(len(distinct)) for version in TENSES]
    prompts = Task(worked=tuple(worked)).prompts(model, drawn)
    values = labels(prompts)["tense"].map(dict(zip(TENSES, VALUES[feature], strict=True)))
    return replace(prompts, columns=labels(prompts)[["group", "verb"]].assign(**{feature: values}), texts=None)
