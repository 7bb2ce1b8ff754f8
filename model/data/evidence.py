"""Lexical tests of whether a movie has any evidence for a new question."""

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

import Stemmer

from pipeline.text.sentences import tokenize
from pipeline.text.terms import STOP_WORDS

if TYPE_CHECKING:
    from model.data.corpus import Corpus

_stemmer = Stemmer.Stemmer("english")


def extract_content_stems(text: str) -> set[str]:
    """Return the stems of the words of `text`, excluding English stop words."""
    return set(_stemmer.stemWords([word for word in tokenize(text) if word not in STOP_WORDS]))


def is_in_story(corpus: Corpus, key: str, texts: Iterable[str]) -> bool:
    """Return True if a content word of `texts` occurs in any story of the movie `key`."""
    stems = extract_content_stems(" ".join(texts))
    story_lines = chain.from_iterable(corpus.story(key, source).lines for source in corpus.sources)
    return any(stems & extract_content_stems(line) for line in story_lines)


def is_out_of_vocabulary(corpus: Corpus, texts: Iterable[str]) -> bool:
    """Return True if `texts` have content words, and none is in the word vectors or in the cache's questions."""
    stems = extract_content_stems(" ".join(texts))
    question_texts = (" ".join([question.text, *question.choices]) for question in corpus.cache.questions)
    reference_texts = chain(question_texts, corpus.get_vocabulary())
    return bool(stems) and not any(stems & extract_content_stems(text) for text in reference_texts)
