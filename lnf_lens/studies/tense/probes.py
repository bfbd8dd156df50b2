"""Where the tense can be read off, and whether the source verb and the generated verb encode it alike."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lnf_lens.language.activations import residuals
from lnf_lens.language.probes import Probe, cosine, folds_by_group, held_out, weight_similarity
from lnf_lens.language.tasks import Task, labels
from lnf_lens.report import figures
from lnf_lens.report.display import with_interval
from lnf_lens.report.page import Section
from lnf_lens.statistics import estimate
from lnf_lens.studies.study import Study
from lnf_lens.studies.tense.concentration import concentration
from lnf_lens.studies.tense.setting import LEAST_VERBS, Setting, shared_word_findings

_SITES = {"source verb": "src_verb_tok[-1]", "pre_verb_gen": "pre_verb_gen", "generated verb": "gen_verb[-1]"}
_PIECES = {"first": "src_verb_tok[0]", "last": "src_verb_tok[-1]", "mean": "src_verb_tok"}
_SIMILARITY_CAPTIONS = (
    "Two probes have one direction where the cosine nears its ceiling, which is that of two probes at one position. "
    "The floor is what chance gives.",
    "A probe from one verb, tested at the other. Chance is a half.",
    "The two verbs share more than their tense where the same example is above another verb.",
)


@dataclass(frozen=True)
class _Data:
    """`streams[position]` is [layer, example, d_model]."""

    streams: dict[str, np.ndarray]
    labels: pd.DataFrame
    name: str

    @classmethod
    def read(cls, setting: Setting, task: Task) -> "_Data":
        examples = task.examples(4 * setting.size)
        prompts = task.prompts(setting.model, examples, "after")
        pieces = [side.marks("source").sum(1).numpy() for side in (prompts, prompts.paired())]
        frame = labels(prompts).assign(fewest_pieces=np.minimum(*pieces), most_pieces=np.maximum(*pieces))
        frame["source verb"] = [pair.source.form(tense) for pair, tense in examples]
        frame["generated verb"] = [pair.paraphrase.form(tense) for pair, tense in examples]
        wanted = dict.fromkeys([*_SITES.values(), *_PIECES.values()])
        name = "your sentences" if task.corpus else f"the {task.name.replace('_', '-')} task"
        return cls(residuals(setting.model, prompts, wanted), frame, name)

    @property
    def past(self) -> np.ndarray:
        return (self.labels["tense"] == "past").to_numpy()

    @property
    def folds(self) -> np.ndarray:
        return folds_by_group(self.labels["verb"])

    def scored(self, right: np.ndarray, among: np.ndarray | slice = slice(None)) -> tuple[float, float, float]:
        return estimate(right, self.labels["verb"].to_numpy()[among])

    def transfer(
        self, train: np.ndarray, x: np.ndarray, test: np.ndarray, tested_on: np.ndarray
    ) -> tuple[float, float, float]:
        return self.scored(Probe.fit(x[train], self.past[train]).right(tested_on[test], self.past[test]), test)

    def has_verbs(self, *subsets: np.ndarray) -> bool:
        return all(self.labels["verb"][subset].nunique() >= LEAST_VERBS for subset in subsets)


def probes(setting: Setting) -> Study:
    """How well linear probes read the tense at each layer, and whether they transfer between positions."""
    own = same = _Data.read(setting, setting.task)
    if setting.task.name != "same_verb" and not setting.has_own_sentences:
        same = _Data.read(setting, Task.of("same_verb", setting.task.style, setting.seed))
    middle = (setting.adapter.n_layers + 1) // 2
    # Thousands of small solves, which threads only slow down.
    with threadpool_limits(1, "blas"):
        parts = [
            _by_layer(own, middle),
            _similarity(same, middle),
            _pieces(same, middle),
            concentration(setting, middle),
        ]
    return Study.join("", parts)


def _share(table: pd.DataFrame, **wanted: object) -> str:
    row = table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)].iloc[0]
    return with_interval(row["accuracy"], row["low"], row["high"], ".0%")


def _by_layer(data: _Data, middle: int) -> Study:
    # Outside English, a verb is neither.
    regular, irregular = (data.labels["regular"].isin([value]).to_numpy() for value in (True, False))
    shuffled = np.random.default_rng(0).permutation(data.past)
    rows = []
    for site, position in _SITES.items():
        for layer, x in enumerate(data.streams[position]):
            rows.append((site, layer, "held-out verbs", *data.scored(held_out(x, data.past, data.folds))))
            rows.append((site, layer, "shuffled labels", *data.scored(held_out(x, shuffled, data.folds))))
            if data.has_verbs(regular, irregular):
                rows.append((site, layer, "regular to irregular", *data.transfer(regular, x, irregular, x)))
    table = pd.DataFrame(rows, columns=["position", "layer", "test", "accuracy", "low", "high"])
    findings = [_site_finding(table[table["position"] == site], site, middle) for site in _SITES]
    verbs = data.labels["verb"].nunique()
    findings.insert(0, f"The probes use {len(data.labels):,} examples of {data.name}, with {verbs:,} verbs.")
    for site in ("source verb", "generated verb"):
        findings += shared_word_findings(f"the {site}", data.labels[site], data.labels["verb"])
    if not data.has_verbs(regular, irregular):
        findings.append(
            f"Regular-to-irregular transfer is left out: it needs {LEAST_VERBS} English verbs of each kind."
        )
    plots = [
        figures.lines(part, "layer", "accuracy", f"accuracy at {site}", "test")
        for site, part in table.groupby("position", sort=False)
    ]
    note = "Layer 0 is the embedding, and layer k the stream after k blocks. The middle layer was chosen beforehand."
    for plot in plots:
        figures.captioned(
            plot, "The tense can be read wherever the held-out line is above that of the shuffled labels."
        )
    at_end = _share(table, position="pre_verb_gen", layer=middle, test="held-out verbs")
    answer = f"At the last token in layer {middle}, a probe reads the tense of {at_end} of held-out verbs."
    section = Section("Where can the tense be read off?", findings, [note, *plots])
    return Study("", [section], {"probes": table}, [answer])


def _site_finding(table: pd.DataFrame, site: str, middle: int) -> str:
    finding = (
        f"At {site}, layer {middle}, a probe gets {_share(table, layer=middle, test='held-out verbs')} of held-out "
        f"verbs right. The embedding alone gives {_share(table, layer=0, test='held-out verbs')}, and shuffled labels "
        f"{_share(table, layer=middle, test='shuffled labels')}."
    )
    if "regular to irregular" not in set(table["test"]):
        return finding
    return f"{finding} Regular-to-irregular transfer gives {_share(table, layer=middle, test='regular to irregular')}."


def _with_another_verb(data: _Data) -> list[int]:
    """For each example, the nearest earlier one in the same tense that has another verb."""
    verbs, past, rows = pd.factorize(data.labels["verb"])[0], data.past, []
    for row in range(len(verbs)):
        others = np.flatnonzero((verbs != verbs[row]) & (past == past[row]))
        rows.append(int(others[np.searchsorted(others, row) - 1]))
    return rows


def _similarity(data: _Data, middle: int) -> Study:
    weights, transfers, distances, another_verb = [], [], [], _with_another_verb(data)
    streams = zip(data.streams[_SITES["source verb"]], data.streams[_SITES["generated verb"]], strict=True)
    for layer, (source, generated) in enumerate(streams):
        splits = weight_similarity(source, generated, data.past, data.labels["verb"])
        weights += [(layer, name, values.mean(), values.min(), values.max()) for name, values in splits.items()]
        for name, one, other in (
            ("source to generated", source, generated),
            ("generated to source", generated, source),
        ):
            transfers.append((layer, name, *data.scored(held_out(one, data.past, data.folds, other))))
        centre = (source.mean(0) + generated.mean(0)) / 2
        for name, other in (("same example", generated), ("another verb", generated[another_verb])):
            distances.append((layer, name, *data.scored(cosine(source - centre, other - centre))))
    weight, distance = (
        pd.DataFrame(rows, columns=["layer", "of", "cosine", "low", "high"]) for rows in (weights, distances)
    )
    transfer = pd.DataFrame(transfers, columns=["layer", "test", "accuracy", "low", "high"])
    at = {
        row.of: with_interval(row.cosine, row.low, row.high)
        for row in pd.concat([weight, distance]).itertuples()
        if row.layer == middle
    }
    findings = [
        f"On {data.name} at layer {middle}, the source-verb and generated-verb probes have a cosine of "
        f"{at['cosine']}, beside a floor of {at['floor']} and a split-half ceiling of {at['ceiling']} (ranges over "
        f"splits). The source's probe gets {_share(transfer, layer=middle, test='source to generated')} right at the "
        f"generated verb, and the reverse {_share(transfer, layer=middle, test='generated to source')}.",
        f"The two verbs' centred representations have a cosine of {at['same example']}, against {at['another verb']} "
        "for an example with another source verb, in the same tense.",
    ]
    plots = [
        figures.lines(weight, "layer", "cosine", "cosine of the probes' weights", "of"),
        figures.lines(transfer, "layer", "accuracy", "accuracy at the other position", "test"),
        figures.lines(distance, "layer", "cosine", "cosine of the representations", "of"),
    ]
    for plot, caption in zip(plots, _SIMILARITY_CAPTIONS, strict=True):
        figures.captioned(plot, caption)
    tables = {"probe_cosines": weight, "probe_transfer": transfer, "representation_cosines": distance}
    return Study("", [Section("Is it the same direction at both verbs?", findings, list(plots))], tables)


def _pieces(data: _Data, middle: int) -> Study:
    """Verbs that are split in one tense only are left out, since being split would give their tense away."""
    title = "Do split verbs encode it the same way?"
    single, split = (data.labels["most_pieces"] == 1).to_numpy(), (data.labels["fewest_pieces"] > 1).to_numpy()
    if not data.has_verbs(single, split):
        need = f"{LEAST_VERBS} verbs that are one token in both tenses, and as many that are several"
        return Study("", [Section(title, [f"Left out on {data.name}: it needs {need}."])])
    folds = folds_by_group(data.labels["verb"][single])
    rows = []
    for layer, whole in enumerate(data.streams[_PIECES["last"]]):
        right = held_out(whole[single], data.past[single], folds)
        rows.append((layer, "one-token verbs", *data.scored(right, single)))
        rows += [
            (layer, name, *data.transfer(single, whole, split, data.streams[at][layer])) for name, at in _PIECES.items()
        ]
    table = pd.DataFrame(rows, columns=["layer", "piece", "accuracy", "low", "high"])
    shares = {name: _share(table, layer=middle, piece=name) for name in table["piece"].unique()}
    finding = (
        f"On {data.name}, a probe trained on one-token verbs at layer {middle} gets {shares['one-token verbs']} of "
        f"held-out ones right. On {data.labels['verb'][split].nunique()} split verbs it gets {shares['last']} from the "
        f"last piece, {shares['first']} from the first and {shares['mean']} from their mean."
    )
    plot = figures.lines(table, "layer", "accuracy", "accuracy", "piece")
    figures.captioned(plot, "A split verb is several tokens. The piece with the highest line holds its tense.")
    return Study("", [Section(title, [finding], [plot])], {"probe_pieces": table})
