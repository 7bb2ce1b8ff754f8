from pathlib import Path

import pytest

from model.train import train
from model.training.record import read_record
from pipeline.extract import extract
from tests.inputs import format_srt, write_file

# The story's form and the choice's form of each word. An English stemmer gives each pair two different stems.
ANIMALS = {"Hunden": "Hund", "Pferden": "Pferd", "Schafen": "Schaf", "Schweinen": "Schwein"}


@pytest.fixture(scope="module")
def german_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("german")
    questions = []
    for movie_index in range(16):
        answer = movie_index % len(ANIMALS)
        cues = [
            (1, 2, f"Die Kinder spielen im Garten mit den {list(ANIMALS)[answer]}, und niemand ruft sie zurück."),
            (3, 4, f"Es ist schon {movie_index} Uhr und wird dunkel."),
        ]
        write_file(directory / f"movies/{movie_index}.srt", format_srt(cues))
        questions.append(
            {
                "movie": movie_index,
                "split": "train" if movie_index < 12 else "val",
                "question": "Womit spielt das Kind?",
                "answers": list(ANIMALS.values()),
                "answer": answer,
            }
        )
    write_file(directory / "movies/qa.json", questions)
    vectors_path = write_file(directory / "vectors.txt", "x" + " 1" * 50)
    assert extract(directory / "movies", directory / "features", vectors=vectors_path).ok
    return directory / "features"


@pytest.mark.parametrize("model", ["rwmn", "dmn+", "matcher", "sscb"])
def test_stemmer_language_is_detected_from_the_stories(german_cache, model):
    assert train(german_cache, model=model, out="run").accuracy == 100
    assert read_record(Path("run")).settings["stemmer"] == "de"
