from dataclasses import FrozenInstanceError

import pytest

from model.data.tasks import load_corpus
from pipeline.cache.reader import Cache
from pipeline.extract import extract
from tests.inputs import write_video


def test_provenance_reports_no_vectors_if_the_stories_have_no_words(tmp_path):
    write_video(tmp_path / "movies/silent.mp4", 1)
    extract("movies", "features", stages=["vectors", "text"])
    provenance = load_corpus(Cache("features"), "video").get_provenance()
    assert provenance["vectors"] == "none, as the stories have no words"


def test_a_new_context_leaves_the_original_corpus_unchanged(synthetic_movieqa):
    corpus = load_corpus(Cache(synthetic_movieqa / "features"))
    story = corpus.story("tt00")
    derived = corpus.with_context(encoder_digest="digest")
    assert derived.context.encoder_digest == "digest"
    assert derived.story("tt00") is story
    assert corpus.context.encoder_digest is None
    with pytest.raises(FrozenInstanceError):
        corpus.context = derived.context
