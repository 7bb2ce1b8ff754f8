"""The DMN through the commands, on generated data in the formats of bAbI and VQA."""

import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from model.data.open_answers import ImageCorpus
from model.train import train
from model.training.record import read_record
from pipeline.extract import extract
from tests.inputs import write_file
from tests.model.conftest import assert_no_device_sync

SEQUENCE_TASK = 8  # bAbI's task whose answers are lists
VQA_ANNOTATOR_COUNT = 10


def generate_babi_text(seed, story_count, has_sequences):
    """Return a bAbI file with one question per story. With `has_sequences`, about half of the answers are two words."""
    rng = random.Random(seed)
    lines = []
    for _ in range(story_count):
        names = rng.sample(["Ann", "Bob", "Eve"], 3)
        objects = rng.sample(["milk", "map", "key"], 3)
        fact_index = rng.randrange(2)
        name = names[fact_index]
        answer = objects[fact_index]
        if has_sequences and fact_index == 1:
            answer += f",{name.lower()}"
        lines += [
            f"1 {names[0]} took the {objects[0]}.",
            f"2 {names[1]} took the {objects[1]}.",
            f"3 What has {name}?\t{answer}\t{fact_index + 1}",
            f"4 {name} took the {objects[2]}.",
        ]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def babi_cache(tmp_path_factory):
    """A cache of tasks 1 and 8. One of each task's 100 test questions has an answer that is not in its training set."""
    directory = tmp_path_factory.mktemp("babi")
    for task in (1, SEQUENCE_TASK):
        has_sequences = task == SEQUENCE_TASK
        test_text = generate_babi_text(1, 99, has_sequences) + "\n1 Ann took it.\n2 What?\tunseen\t1"
        write_file(directory / f"en/qa{task}_generated_train.txt", generate_babi_text(0, 1500, has_sequences))
        write_file(directory / f"en/qa{task}_generated_test.txt", test_text)
    extract(directory / "en", directory / "features")
    return directory / "features"


def write_vqa_split(directory, split, image_ids):
    """Write single-colour images. Four annotators agree on each colour answer, and two on each yes/no answer."""
    (directory / split).mkdir(parents=True)
    questions = []
    annotations = []
    for image_id in image_ids:
        colour = "blue" if image_id % 2 else "red"
        Image.new("RGB", (64 + image_id, 48), colour).save(directory / split / f"COCO_{split}_{image_id:012}.jpg")
        examples = [("What colour?", colour, "other", 4), ("Is it?", "yes", "yes/no", 2)] * 40
        for question_id, (text, answer, answer_type, vote_count) in enumerate(examples, 100 * image_id):
            votes = [answer] * vote_count + ["x"] * (VQA_ANNOTATOR_COUNT - vote_count)
            questions.append({"question_id": question_id, "image_id": image_id, "question": text})
            annotations.append(
                {
                    "question_id": question_id,
                    "multiple_choice_answer": answer,
                    "answers": [{"answer": vote} for vote in votes],
                    "answer_type": answer_type,
                }
            )
    write_file(directory / f"v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
    write_file(directory / f"v2_mscoco_{split}_annotations.json", {"annotations": annotations})


def test_learns_single_word_and_sequence_answers_on_babi(babi_cache, cli, device):
    flags = ["--task", "all", "--epochs", 25, "--device", device, "--out", "all", "--json"]
    table = cli("train", "--cache", babi_cache, *flags)
    assert table["errors"] == {"qa1": 1.0, "qa8": 1.0}
    assert table["failed"] == []
    assert table["split"] == "test"
    assert max(table["controls"].values()) < 60
    assert cli("evaluate", "all", "--device", device, "--json")["errors"] == table["errors"]

    record = read_record(Path("all/qa8"))
    assert set(record.settings["classes"]) == {"", "ann", "bob", "eve", "key", "map", "milk"}  # without "unseen"
    assert min(record.folds[0].validation_keys) > max(record.folds[0].training_keys)
    assert sorted(path.suffix for path in Path("all/qa1").iterdir()) == [".json", ".jsonl", ".safetensors"]

    cli("report", "all", "--out", "page.html")
    page = Path("page.html").read_text()
    for expected in ("qa1", "qa8", "99.0", "What has ", " took the "):
        assert expected in page


def test_supervised_gates_select_the_supporting_fact(babi_cache, cli):
    flags = ["--supervise-gates", "--recipe", "paper", "--epochs", 12, "--restarts", 1, "--out", "run"]
    cli("train", "--cache", babi_cache, *flags)
    facts = generate_babi_text(0, 1, has_sequences=False).splitlines()[:2]
    for fact_index, fact in enumerate(facts):
        _, name, *_, expected_answer = fact.removesuffix(".").split()
        reply = cli("ask", "run", "--movie", "qa1/train/000000", f"What has {name}?", "--json")
        assert reply["lines"][0]["number"] == fact_index
        assert reply["answers"][0]["text"] == expected_answer


def test_rwmn_rejects_open_answers(babi_cache, cli):
    assert "needs multiple-choice" in cli("train", "--cache", babi_cache, "--model", "rwmn", status=1)


@pytest.mark.parametrize("flags", [{"model": "odmn"}, {"supervise_gates": True}, {"top_facts": 1}])
def test_training_step_on_babi_does_not_synchronize_with_the_device(babi_cache, flags):
    assert_no_device_sync(babi_cache, task="qa8", **flags)


def test_validation_images_are_contiguous_blocks():
    corpus = ImageCorpus(cache=None, task="images", sources=[])
    validation_keys = corpus.select_validation_keys([f"image{index}" for index in range(800)], 0)
    indices = sorted(int(key.removeprefix("image")) for key in validation_keys)
    assert len(indices) == 80
    assert np.count_nonzero(np.diff(indices) > 1) < 10


def test_vqa_uses_the_image_and_is_scored_by_consensus(tmp_path, resnet18, cli, device):
    write_vqa_split(tmp_path / "vqa", "train2014", range(10))
    write_vqa_split(tmp_path / "vqa", "val2014", range(10, 16))
    assert extract(tmp_path / "vqa", "features", **resnet18).ok
    result = train(hidden=16, epochs=8, out="run", device=device)
    assert result.model == "dmn+"
    assert result.split == "val"
    assert result.by_category == {"other": 100, "yes/no": 60}
    assert max(result.controls.values()) < 60

    cli("report", "run", "--out", "page.html")
    assert Path("page.html").read_text().count("data:image/jpeg") == 3 * 3
    assert cli("ask", "run", "--movie", "11", "What colour?", "--json")["answers"][0]["text"] == "blue"
    assert_no_device_sync("features", hidden=16)
