"""Word2Vec through gensim: skip-gram training within a fixed budget, and the Google News vectors."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from contextvars import copy_context
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import RwmnError, describe_error
from pipeline.runtime.progress import Cancelled, report_progress
from pipeline.text.sentences import tokenize

WIDTH = 300
WINDOW = 15
LEARNING_RATE = 0.075
# The number of words that training reads over all epochs. A small corpus needs many epochs, and a large one few.
WORD_BUDGET = 6_000_000
MIN_EPOCHS = 3
MAX_EPOCHS = 20
# The number of (word, context word) pairs over all epochs, which determines the training time.
PAIR_BUDGET = 15_000_000
SUBSAMPLING_THRESHOLDS = np.geomspace(1e-3, 3e-5, 12).tolist()  # descending from gensim's default
SENTENCES_PER_CANCELLATION_CHECK = 1000


def train_word2vec(lines: Sequence[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the vocabulary of `lines`, each word's count, and its centred vector."""
    corpus = [words for line in lines if (words := [sys.intern(word) for word in tokenize(line)])]
    if not corpus:
        return [], np.empty(0), np.empty((0, WIDTH), np.float32)
    from gensim.models import Word2Vec
    from gensim.models.callbacks import CallbackAny2Vec

    word_count = sum(map(len, corpus))
    epochs = int(np.clip(round(WORD_BUDGET / word_count), MIN_EPOCHS, MAX_EPOCHS))
    context = copy_context()

    class CancellableCorpus:
        def __iter__(self) -> Iterator[list[str]]:
            with suppress(Cancelled):  # gensim iterates in a thread, and hangs if that raises
                for sentences in batched(corpus, SENTENCES_PER_CANCELLATION_CHECK, strict=False):
                    context.run(report_progress)
                    yield from sentences

    class EpochProgress(CallbackAny2Vec):
        def on_epoch_end(self, model: Any) -> None:
            report_progress(1 / epochs)

    model = Word2Vec(
        CancellableCorpus(),
        vector_size=WIDTH,
        sg=1,
        window=WINDOW,
        min_count=1,
        alpha=LEARNING_RATE,
        epochs=epochs,
        workers=1,  # with more, training is not reproducible
        seed=0,
        sample=select_subsampling_threshold(corpus, PAIR_BUDGET / epochs),
        callbacks=[EpochProgress()],
    )
    return model.wv.index_to_key, model.wv.expandos["count"], model.wv.vectors - model.wv.vectors.mean(0)


def select_subsampling_threshold(corpus: Sequence[Sequence[str]], max_pair_count: float) -> float:
    """Return the highest threshold (gensim's `sample`) that leaves an epoch at most `max_pair_count` word pairs.

    Frequent words take most of the training time, so subsampling them costs less accuracy than fewer epochs would.
    """
    counts = np.array(list(Counter(chain.from_iterable(corpus)).values()))
    frequencies = counts / counts.sum()
    sentence_lengths = np.array(list(map(len, corpus)))
    for threshold in SUBSAMPLING_THRESHOLDS:
        retained_fraction = np.minimum(frequencies, np.sqrt(threshold * frequencies) + threshold).sum()  # as in gensim
        retained_lengths = sentence_lengths * retained_fraction
        if (retained_lengths * np.minimum(retained_lengths, WINDOW)).sum() <= max_pair_count:
            break
    return threshold


def locate_vector_file(name: str) -> Path:
    """Return the file that --vectors names. `google-news` is downloaded on first use."""
    if name != "google-news":
        return Path(name)
    import gensim.downloader

    try:
        with redirect_stdout(sys.stderr):
            return Path(gensim.downloader.load("word2vec-google-news-300", return_path=True))
    except Exception as error:  # gensim raises a bare Exception for a bad checksum
        raise RwmnError(
            f"Cannot download the Google News vectors ({describe_error(error)}). "
            "Fetch GoogleNews-vectors-negative300.bin.gz elsewhere, and give it with --vectors FILE."
        ) from error
