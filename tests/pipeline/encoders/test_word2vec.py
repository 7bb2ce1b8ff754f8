"""The subsampling threshold of Word2Vec, against gensim's count of the words that remain."""

import numpy as np
from gensim.models import Word2Vec

from pipeline.encoders.word2vec import SUBSAMPLING_THRESHOLDS, select_subsampling_threshold

CORPUS = [[f"w{rank}" for rank in ranks] for ranks in np.random.default_rng(0).zipf(1.2, (2000, 12))]


def count_word_pairs(threshold):
    model = Word2Vec(min_count=1, sample=threshold)
    model.scan_vocab(CORPUS)
    mean_sentence_length = model.prepare_vocab(dry_run=True)["downsample_total"] / len(CORPUS)
    return len(CORPUS) * mean_sentence_length**2


def test_the_largest_threshold_within_the_pair_budget_is_selected():
    pair_count = count_word_pairs(SUBSAMPLING_THRESHOLDS[4])
    assert select_subsampling_threshold(CORPUS, np.inf) == Word2Vec().sample
    assert select_subsampling_threshold(CORPUS, 1.01 * pair_count) == SUBSAMPLING_THRESHOLDS[4]
    assert select_subsampling_threshold(CORPUS, 0.99 * pair_count) == SUBSAMPLING_THRESHOLDS[5]
    assert select_subsampling_threshold(CORPUS, 0) == SUBSAMPLING_THRESHOLDS[-1]
