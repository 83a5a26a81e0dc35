import pytest

from moe_transformer import Experiment, UserError, register
from tests.problems.files import examples, write

EN, DE = 'a dog\n"No," she said.\n', "ein Hund\n„Nein“, sagte sie.\n"
PAIRS = list(zip(EN.splitlines(), DE.splitlines(), strict=True))
TSV = "".join(f"{en}\t{de}\n" for en, de in PAIRS)


def sides(source, target):
    return {"parallel_text.source": source, "parallel_text.target": target}


def read(folder, files, config=None):
    return examples("parallel_text", write(folder, files), config)


@pytest.mark.parametrize(
    ("files", "config"),
    [
        ({"train.en": EN, "train.de": DE, "train.fr": "x", ".DS_Store": b"\xff"}, None),
        ({"train.lc.tok.en.gz": EN, "train.lc.tok.de": DE}, None),
        ({"train.de-en.en": EN, "train.de-en.de": DE, "train.de-en.ids": "x"}, None),
        ({"en/train.txt": EN, "de/train.txt": DE}, None),
        ({"src-train.txt": EN, "tgt-train.txt": DE}, None),
        ({"a.de": EN, "a.en": DE}, sides("de", "en")),
        ({"a.PT-BR": EN, "a.PT": DE}, sides("pt-BR", "pt")),
        ({"a.PT": EN, "a.PT-BR": DE}, sides("pt", "pt-BR")),
        ({"a.en": "\ufeff" + EN.replace("\n", "\r\n") + "\n \n", "a.de": DE.strip()}, None),
        ({"a.en": "\n" + EN, "a.de": "\n" + DE}, None),
        ({"a.tsv": TSV + "\t\n\n"}, None),
        ({"a.tsv": TSV.replace("\n", "\tcredit\n")}, sides("1", "2")),
        ({"a.tsv": '"a dog"\t"ein Hund"\n"""No,"" she said."\t"„Nein“, sagte sie."'}, None),
        ({"a.tsv": "Source\tTarget\n" + TSV}, None),
        ({"a.tsv": "de\ten\n" + TSV}, sides("de", "en")),
        ({"a.tsv": TSV.replace('"No," she said.', '"""No,"" she said."')}, None),
    ],
)
def test_every_layout_gives_the_same_pairs(tmp_path, files, config):
    assert read(tmp_path, files, config) == {"train": PAIRS}


def test_splits_are_found_by_name_and_a_tab_in_an_aligned_file_is_text(tmp_path):
    files = {f"{name}.{side}": f"{name}\t{side}" for name in ("val", "test_2016") for side in "ab"}
    assert read(tmp_path, files, sides("a", "b")) == {
        "validation": [("val\ta", "val\tb")],
        "test": [("test_2016\ta", "test_2016\tb")],
    }


def test_a_line_that_is_blank_on_one_side_keeps_its_place(tmp_path, caplog):
    assert read(tmp_path, {"a.en": "\nb", "a.de": "x\ny"}) == {"train": [("", "x"), ("b", "y")]}
    assert "1 of the 2 examples" in caplog.text


def test_a_quotation_in_a_tsv_is_text(tmp_path):
    assert read(tmp_path, {"a.tsv": '"Hi."\t"Hallo."\n' + TSV})["train"][0] == ('"Hi."', '"Hallo."')


def test_guesses_are_reported(tmp_path, caplog):
    read(tmp_path, {"raw/train.tsv": TSV, "tok/train.tsv": TSV})
    assert "line 1 is read as a pair" in caplog.text
    assert "several folders" in caplog.text


def test_one_file_gives_two_splits(tmp_path):
    path = write(tmp_path, {"a.txt": TSV * 5}) / "a.txt"
    lines = register.problem["parallel_text"](Experiment(), path).prepare().fingerprint()
    assert (lines["train"][:4], lines["validation"][:4]) == ("9 of", "1 of")


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({"a.en": EN + "c\n", "a.de": DE}, None, "a.en, line 3 has no partner.*a.de has 2"),
        ({"a.en": EN + "\n", "a.de": DE + "c\n"}, None, "a.de, line 3 has no partner"),
        ({"a.en": EN, "a.de": DE.encode("utf-16")}, None, "a.de, line 1 is not UTF-8"),
        ({"a.en": EN, "a.fr": DE}, None, "a.en has no partner.*parallel_text.target"),
        ({"a.es": EN, "a.fr": DE}, None, "parallel_text.source.*It has: a.es, a.fr"),
        ({"a.en": "", "a.de": "\n"}, None, "a.en has no examples"),
        ({"a.tsv": TSV + "a\tb\tc\n"}, None, "a.tsv, line 3 has 3 column.*and line 1 has 2"),
        ({"a.tsv": TSV + "a\n"}, None, "a.tsv, line 3 has 1 column"),
        ({"a.tsv": "a\tb\tc\n"}, None, "line 1 has 3 field.*parallel_text.source"),
        ({"a.tsv": TSV}, sides("en", "de"), 'no field "en".*no header'),
        ({"a.tsv": TSV}, sides("en", "EN"), "are both en"),
        ({"a.tsv": TSV}, {"parallel_text.source": "en"}, "set both"),
    ],
)
def test_bad_data_is_refused_with_the_cause(tmp_path, files, config, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files, config)
