from pathlib import Path

import pytest

from model.search import search
from pipeline.extract import extract
from tests.inputs import write_file

BEST_SENTENCE = "Ann plays the old violin."
WEAKER_SENTENCE = "The old violin is broken, says the neighbour."


@pytest.mark.parametrize("sentences", [(WEAKER_SENTENCE, BEST_SENTENCE), (BEST_SENTENCE, WEAKER_SENTENCE)])
def test_page_shows_the_sentences_of_one_line_in_story_order(sentences, monkeypatch):
    monkeypatch.setattr("model.retrieval.text_search.MAX_NEIGHBOUR_SCORE_RATIO", 1.0)  # merge any weaker neighbour
    write_file(Path("stories/story.txt"), f"It rains.\n{' '.join(sentences)}\nNobody comes.\n")
    assert extract("stories", "features", vectors=write_file(Path("vectors.txt"), "violin 1 2\nann 2 1\n")).ok

    [hit] = search(BEST_SENTENCE, out="hits.html").results[0].hits
    assert hit.text == BEST_SENTENCE
    assert [neighbour.start for neighbour in hit.neighbours] == [hit.start]
    _, _, hit_list = Path("hits.html").read_text().partition("<ol")
    assert hit_list.index(sentences[0]) < hit_list.index(sentences[1])
