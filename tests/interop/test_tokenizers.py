import json
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import moe_transformer as moe
from moe_transformer.data import ChatTemplate, Task, Text, TextProblem, Tokenizer
from moe_transformer.data.packing import NOTHING, Example, Rows
from moe_transformer.data.tokenizers import hugging_face
from moe_transformer.data.tokenizers.published import (
    encode_alike,
    published_tokenizer,
    read_tokenizer,
)
from moe_transformer.decoding.jobs import Job
from moe_transformer.interop.files import Repository
from moe_transformer.interop.vocabularies import as_hugging_face
from tests.data.test_tokenizers import CODE, learn
from tests.interop.stored import TEXT, copy_of, edit_json
from tests.problems.chats import byte_backend
from tests.tiny import tiny

START, END = 1, 2


@pytest.fixture
def adding(imported):
    """It adds a start token, and a space."""
    return Tokenizer.load(imported("mixtral") / "tokenizer")


@pytest.fixture
def plain(imported):
    return Tokenizer.load(imported("olmoe") / "tokenizer")


def batch_of(tokenizer, documents, length):
    class Documents(TextProblem):
        def documents(self, split):
            return documents

    batch = next(Documents(tiny()).prepare(tokenizer).eval_batches("validation", 1, length))
    return {key: array[0, batch["segments"][0] > 0].tolist() for key, array in batch.items()}


def test_a_document_has_a_start_token_only_if_the_tokenizer_adds_one(adding, plain):
    a, b = adding.encode("the cat")
    batch = batch_of(adding, ["the cat", "the"], 8)
    assert (batch["tokens"], batch["targets"]) == ([START, a, b, START, a], [a, b, END, a, END])
    assert batch["positions"] == [0, 1, 2, 0, 1]
    a, b = plain.encode("the cat")
    batch = batch_of(plain, ["the cat", "the"], 8)
    assert (batch["tokens"], batch["targets"]) == ([END, a, b, END, a], [a, b, END, a, END])
    assert (batch["segments"], batch["positions"]) == ([1, 2, 2, 3, 4], [0, 0, 1, 0, 0])


@pytest.mark.parametrize(
    ("inputs", "start_ids", "text", "pieces"),
    [
        (None, [START], [7, 8], [([START, 7, 8], [7, 8, END])]),
        (None, [], [7, 8], [([END], [7]), ([7, 8], [8, END])]),
        (None, [], [], [([END], [END])]),
        (Text(), [START], [7], [([START, 5, END, 7], [7, END])]),
        (Text(), [], [7], [([5, END, 7], [7, END])]),
    ],
)
def test_examples_start_likewise(inputs, start_ids, text, pieces):
    rows = Rows(tiny(), Task(inputs), END, 8, start_ids)
    found = rows.pieces(Example(np.array([5]) if inputs else NOTHING, np.array(text, int)), "it")
    assert [(piece.tokens.tolist(), piece.targets.tolist()) for piece in found] == pieces


@pytest.mark.parametrize("text", [f"{TEXT}\n   " * 1500, "thecat" * 12_000, "the</s> cat"], ids=len)
def test_a_streamed_document_has_the_ids_of_its_whole_text(adding, text):
    ids = adding.encode(text).tolist()
    batch = batch_of(adding, [text], len(ids) + 5)
    assert (batch["tokens"], batch["targets"]) == ([START, *ids], [*ids, END])
    assert set(batch["segments"]) == {1}


def test_a_continuation_keeps_its_space_and_ends_at_any_stop_token(imported, adding, monkeypatch):
    the, cat = adding.encode("the cat")
    run = moe.load(imported("mixtral"), mesh="data=1")
    run.tokenizer._stop_ids = END, 0
    add = Job.add
    monkeypatch.setattr(Job, "add", lambda job, _, ends: add(job, [cat, the, 0, cat], ends))
    assert moe.generate(run, ["the", ""], max_new_tokens=9) == [" cat the", "cat the"]


@pytest.mark.parametrize(
    ("generation", "config", "stop_ids"),
    [([5, END], 6, (END, 5)), (None, [6, 7], (6, 7)), (None, 50279, (END,))],
)
def test_the_end_token_is_found_where_transformers_looks(tmp_path, generation, config, stop_ids):
    folder = copy_of("olmoe", tmp_path / "model")
    edit_json(folder / "generation_config.json", {"eos_token_id": generation})
    shape = SimpleNamespace(vocab_size=44, eos_token_id=config)
    assert (
        read_tokenizer(Repository(folder), shape.vocab_size, shape.eos_token_id).stop_ids
        == stop_ids
    )
    with pytest.raises(moe.UserError, match="has 41 ids, and the model has only vocab_size=40"):
        read_tokenizer(Repository(folder), 40, None)


def test_a_stored_truncation_cuts_no_text(plain):
    limit = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    spec = json.dumps(json.loads(plain.files["tokenizer.json"]) | {"truncation": limit})
    kind = type(plain)
    assert len(kind(kind.pack({"tokenizer.json": spec}, 44, [END])).encode(TEXT)) == 18


AWKWARD = "".join(map(chr, range(400))) + " ﬁ語\U0001f600\t\t  x\r\n" + CODE[7].replace("<unk>", "")


@pytest.mark.parametrize("make", [lambda: moe.register.tokenizer["bytes"](), lambda: learn(CODE)])
def test_our_tokenizers_export_with_the_same_ids(make):
    ours = make()
    theirs = as_hugging_face(ours)
    assert theirs.encode(AWKWARD).tolist() == ours.encode(AWKWARD).tolist()
    assert theirs.decode(ours.encode(AWKWARD)) == AWKWARD
    assert (theirs.vocab_size, theirs.start_ids) == (ours.vocab_size, ours.start_ids)


def test_a_new_run_learns_a_lossless_one():
    kind = moe.register.tokenizer["huggingface"]
    tokenizer = kind(kind.train(CODE, 300))
    assert tokenizer.vocab_size == 300 and tokenizer.model == kind.train(CODE, 300)
    assert tokenizer.decode([-1, *tokenizer.encode(AWKWARD), tokenizer.end_id, 300]) == AWKWARD
    assert len(tokenizer.encode(CODE[0])) < len(CODE[0]) / 2
    with pytest.raises(moe.UserError, match="too small"):
        kind.train(CODE, 256)


@pytest.mark.parametrize("name", ["mixtral", "olmoe"])
@pytest.mark.parametrize(
    "words", [["the cat", " ", "\n", "</s>", "<s>", "née"], ["the", "cat", "猫"], ["a"], [" "]]
)
def test_a_long_text_gets_the_tokenizers_own_ids(imported, monkeypatch, name, words):
    monkeypatch.setattr(hugging_face, "_WINDOW_CHARACTERS", 5000)
    tokenizer = Tokenizer.load(imported(name) / "tokenizer")
    text = "".join(np.random.default_rng(0).choice(words, 9000))
    parts = list(tokenizer.encode_blocks(text[i : i + 777] for i in range(0, len(text), 777)))
    np.testing.assert_array_equal(np.concatenate(parts), tokenizer.encode(text))
    assert len(parts) > 2 or len(words) == 1


def test_a_character_that_is_cut_wipes_no_other():
    tokenizer = as_hugging_face(learn(CODE))
    ids = tokenizer.encode("猫犬鳥")
    assert len(ids) == 9 and tokenizer.decode(ids[:-1]) == "猫犬\N{REPLACEMENT CHARACTER}"


def saved(folder, backend=None, **files):
    """Writes a tokenizer of bytes and <end>, and these JSON files beside it."""
    folder.mkdir(exist_ok=True)
    (backend or byte_backend(["<end>"])).save(str(folder / "tokenizer.json"))
    for name, fields in ({"generation_config": {"eos_token_id": 256}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder


DECLARING = {
    "by id": {
        "tokenizer_config": {
            "added_tokens_decoder": {"300": {"content": "<b>"}, "257": {"content": "<a>"}}
        }
    },
    "by name": {"tokenizer_config": {"pad_token": "<b>", "eos_token": "<a>"}},
    "in a list": {"tokenizer_config": {"additional_special_tokens": ["<end>", "<a>", "<b>"]}},
    "in the map": {"special_tokens_map": {"bos_token": {"content": "<a>"}, "unk_token": "<b>"}},
    "in the old file": {"added_tokens": {"<b>": 258, "<a>": 257}},
}


@pytest.mark.parametrize("files", DECLARING.values(), ids=DECLARING)
def test_tokens_that_only_the_other_files_add_get_the_next_ids(tmp_path, files):
    tokenizer = published_tokenizer(f"hf:{saved(tmp_path, **files)}")
    assert tokenizer.encode("<b><end><a>").tolist() == [258, 256, 257]
    assert tokenizer.vocab_size == 259


def test_only_a_padding_token_may_lack_a_row_in_the_model(tmp_path):
    folder = Repository(saved(tmp_path, **DECLARING["by name"]))
    assert read_tokenizer(folder, 258, None).encode("<a><b>").max() == 257
    with pytest.raises(moe.UserError, match="has 258 ids, and the model has only"):
        read_tokenizer(folder, 257, None)


def test_a_tool_use_template_is_read_from_its_own_file(tmp_path):
    (saved(tmp_path) / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0] }}")
    assert ChatTemplate(published_tokenizer(f"hf:{tmp_path}")).render([], tools=["saw"]) == "saw"


def test_tokenizers_are_alike_only_if_every_text_has_the_same_ids(tmp_path):
    starting = byte_backend(["<end>", "<a>", "<b>"])
    starting.post_processor = tokenizers.processors.TemplateProcessing(
        "<a> $A", special_tokens=[("<a>", 257)]
    )
    stripping = tokenizers.AddedToken("<b>", lstrip=True, special=True)
    others = [["<end>", "<a>"], ["<end>", "<b>", "<a>"], ["<end>", "<a>", stripping]]
    usual = published_tokenizer(f"hf:{saved(tmp_path, byte_backend(['<end>', '<a>', '<b>']))}")
    for other in (starting, *map(byte_backend, others)):
        assert not encode_alike(usual, published_tokenizer(f"hf:{saved(tmp_path, other)}"))
    declared = Repository(saved(tmp_path, **DECLARING["in a list"]))
    assert encode_alike(usual, read_tokenizer(declared, 320, None))
