"""Users' sentence tables. They are model-written."""

import re

import pandas as pd

from lnf_lens.language.corpus import COLUMNS


def table(text):
    """A line is a source and its paraphrase, with {past/present} where the two tenses differ."""
    rows = [line.strip().split(" | ") for line in text.strip().splitlines()]
    cells = [[re.sub(r"{(.*?)/(.*?)}", rf"\{side}", cell) for cell in row for side in (1, 2)] for row in rows]
    return pd.DataFrame(cells, columns=COLUMNS)


HARD_ENGLISH = table("""
    The mayor {didn’t/doesn’t} sign the bill. | The bill {wasn’t/isn’t} signed by the mayor.
    The crane {could not/cannot} lift the beam. | The beam {could not/cannot} be lifted by the crane.
    The sisters {had/have} already painted the shed. | The shed {had/has} already been painted by the sisters.
    The farmer {sold/sells} the cow as it {was/is} old. | The cow {was/is} sold as it {was/is} old.
    The baker {had/has} a dog. | The dog {was/is} the baker's.
""")
GERMAN = table("""
    Der Vater {las/liest} den Brief. | Der Brief {wurde/wird} gelesen.
    Die Tante {backte/backt} das Brot. | Das Brot {wurde/wird} gebacken.
    Der Maler {strich/streicht} die Wand. | Die Wand {wurde/wird} gestrichen.
    Die Katze {fing/fängt} die Mäuse. | Die Mäuse {wurden/werden} gefangen.
    Der Chor {sang/singt} das Lied. | Das Lied {wurde/wird} gesungen.
    Die Gäste {aßen/essen} den Kuchen. | Der Kuchen {wurde/wird} gegessen.
    Der Bote {trug/trägt} die Pakete. | Die Pakete {wurden/werden} getragen.
    Die Frau {kaufte/kauft} den Hut. | Der Hut {wurde/wird} gekauft.
    Der Junge {warf/wirft} den Ball. | Der Ball {wurde/wird} geworfen.
    Die Nachbarn {bauten/bauen} das Haus. | Das Haus {wurde/wird} gebaut.
    Der Gärtner {goss/gießt} die Rosen. | Die Rosen {wurden/werden} gegossen.
    Die Ärztin {schrieb/schreibt} das Rezept. | Das Rezept {wurde/wird} geschrieben.
""")
