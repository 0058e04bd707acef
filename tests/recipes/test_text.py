import unicodedata
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

import tn_lightning as tnl
from tests.support import events, trainer
from tn_lightning.recipes.char_lstm.data import TextDataModule
from tn_lightning.recipes.char_lstm.generate import generate_from_checkpoint
from tn_lightning.recipes.char_lstm.network import LanguageModel

TEXT = "\n\n".join(f"Café {n} sells crème,\nand it's warm." for n in range(60))


def module(content=TEXT, name="text.txt", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return TextDataModule(name, lanes=4, chunk=16, seed=0, **options)


def parts(data):
    return {
        stage: [data.vocabulary.decode(each["target"].tolist()) for each in getattr(data, stage)]
        for stage in ("train", "val", "test")
    }


@pytest.mark.parametrize("symbols", ["characters", "bytes", "words"])
@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        f"\n\n{TEXT}\n\n \n".encode(),
        TEXT.replace("\n\n", "\n \n\n").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["mark", "CRLF", "CR", "blank ends", "wide gaps", "decomposed"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, symbols):
    clean, other = module(symbols=symbols), module(saved, "my tëxt.txt", symbols=symbols)
    assert (other.vocabulary, parts(other)) == (clean.vocabulary, parts(clean))


@pytest.mark.parametrize("symbols", ["characters", "bytes"])
def test_every_paragraph_is_in_exactly_one_part(symbols):
    held = parts(module(symbols=symbols))
    assert sorted(each for part in held.values() for each in part) == sorted(
        f"{p}\n\n" for p in TEXT.split("\n\n")
    )
    assert [len(part) for part in held.values()] == [54, 3, 3]


def test_lines_files_and_one_stream():
    assert sum(map(len, parts(module(documents="lines")).values())) == 120
    stream = module(documents="stream")
    assert "".join(each for part in parts(stream).values() for each in part) == f"{TEXT}\n\n"
    assert next(iter(stream.train_dataloader())).input.shape == (16, 4)
    Path("folder/inner").mkdir(parents=True)
    Path("folder/.DS_Store").write_bytes(b"\0\xff")
    for number, paragraph in enumerate(TEXT.split("\n\n")):
        Path(f"folder/inner/{number:02}.txt").write_text(paragraph + "\n", encoding="utf-8")
    assert parts(TextDataModule("folder", "files")) == parts(module())


def test_words_seen_once_in_training_are_unknown():
    data = module(symbols="words")
    assert data.vocabulary.symbols == ["\n", ",", ".", "Café", "and", "crème", "it's", "sells", "warm"]
    assert parts(data)["val"][0].strip() == "Café? sells crème,\nand it's warm."


def test_the_default_text_has_no_paragraph_in_two_parts():
    held = parts(TextDataModule())
    assert len(held["train"]) > 1000 and not set(held["train"]) & {*held["val"], *held["test"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"hello", "too short"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("a" * 200).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["empty", "blank", "short", "cp1252", "UTF-16", "UTF-16 unmarked"],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(content, cause):
    with pytest.raises(ValueError, match=rf"\Atext\.txt: [^\n]*{cause}[^\n]*\Z"):
        module(content)


def test_a_missing_file_is_named():
    with pytest.raises(ValueError, match=r"nowhere\.txt: No such file"):
        TextDataModule("nowhere.txt")


@pytest.mark.parametrize("symbols", ["characters", "bytes", "words"])
def test_a_checkpoint_alone_continues_a_prompt(symbols):
    data = module(symbols=symbols)
    network = LanguageModel(data.vocabulary_size, 16, 32)
    engine = tnl.TBPTTEngine(
        network, nn.CrossEntropyLoss(), lambda parameters: torch.optim.Adam(parameters, 0.03)
    )
    fit = trainer(max_epochs=6, logger=TensorBoardLogger(".", "run", ""), log_every_n_steps=5)
    fit.fit(engine, data)
    fit.save_checkpoint("model.ckpt")
    text = generate_from_checkpoint("model.ckpt", "Café 7 sells", 30, temperature=0)
    assert text.startswith("Café 7 sells crème,\nand it's warm.\n\n")
    assert len({generate_from_checkpoint("model.ckpt", seed=seed, temperature=2) for seed in (1, 1, 2)}) == 2
    shown = make_ndarray(events("run").Tensors("generated/text_summary")[-1].tensor_proto)[0].decode()
    assert "    and it's warm." in shown
    with pytest.raises(ValueError, match="vocabulary is not this text's"):
        trainer().test(engine, module(TEXT.replace("m", "z"), symbols=symbols), ckpt_path="model.ckpt")
    if symbols != "words":
        with pytest.raises(ValueError, match="holds 'Ж'"):
            generate_from_checkpoint("model.ckpt", "CafЖ")


def test_generate_names_what_is_not_its_checkpoint():
    Path("text.ckpt").write_text("hello")
    torch.save({"state_dict": {}}, "other.ckpt")
    for name, cause in (
        ("none", "No such file"),
        ("text", "not a checkpoint"),
        ("other", "holds no vocabulary"),
    ):
        with pytest.raises(ValueError, match=f"{name}.ckpt: {cause}"):
            generate_from_checkpoint(f"{name}.ckpt")


def test_a_word_keeps_its_combining_marks():
    words = ["हिन्दी", "भाषा", "كَتَبَ", "it's", "!"]
    assert module("\n\n".join([" ".join(words)] * 40), symbols="words").vocabulary.symbols == sorted(words)


def test_linked_folders_are_read_and_no_file_twice():
    paragraphs = TEXT.split("\n\n")
    for name, part in (("corpus/a/1.txt", paragraphs[:30]), ("elsewhere/2.txt", paragraphs[30:])):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("\n\n".join(part), encoding="utf-8")
    links = {
        "corpus/b": "../elsewhere",
        "corpus/0": "a",
        "elsewhere/back": "../corpus",
        "corpus/loop": "loop",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert parts(TextDataModule("corpus")) == parts(module())


def test_another_file_is_scored_whole_with_the_corpus_vocabulary():
    Path("other.txt").write_text("Café 3\n\nwarm Ж", encoding="utf-8")
    data = module(test="other.txt")
    assert parts(data) == parts(module()) | {"test": ["Café 3\n\n", "warm ?\n\n"]}
