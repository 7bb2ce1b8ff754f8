"""The `vectors` stage: trained word vectors, and those from a file or from another cache."""

import pickle

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors

from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.extract import extract
from tests.inputs import format_srt, read_arrays, read_directory, write_file


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_trained_vectors_are_reproducible_and_use_only_their_source(data_directory):
    write_file(data_directory / "alpha.descriptions.srt", format_srt([(1, 2, "A zebra appears.")]))
    assert extract(data_directory, "first", stages=["vectors"], movies=[]).ok
    assert extract(data_directory, "second", stages=["vectors"], movies=["gamma"]).ok
    shard = read_arrays("first/vectors/subtitles.h5")
    assert shard["vectors"].shape[1] == 300
    np.testing.assert_array_equal(shard["vectors"], read_arrays("second/vectors/subtitles.h5")["vectors"])
    assert {"ship", "key"} <= set(shard["words"])
    assert not {"zebra", "who"} & set(shard["words"])


@pytest.mark.parametrize(("is_binary", "has_header"), [(True, True), (False, True), (False, False)])
def test_vectors_are_loaded_from_word2vec_files(data_directory, is_binary, has_header):
    expected = np.random.RandomState(0).randn(3, 7).astype(np.float32)
    keyed_vectors = KeyedVectors(7)
    keyed_vectors.add_vectors(["the", "Ann", "key"], expected)
    keyed_vectors.save_word2vec_format("vectors", binary=is_binary, write_header=has_header)
    assert extract(data_directory, "cache", vectors="vectors", stages=["vectors", "text"]).ok
    np.testing.assert_allclose(Cache("cache").encoder("subtitles").get_vectors(["the", "ann", "key"]), expected)


def test_vectors_are_loaded_from_another_cache(data_directory):
    extract(data_directory, "first", stages=["vectors", "text"])
    extract(data_directory, "second", stages=["vectors", "text"], vectors="first")
    expected = read_arrays("first/text/subtitles/alpha.h5")["sentences"]
    np.testing.assert_array_equal(read_arrays("second/text/subtitles/alpha.h5")["sentences"], expected)


def test_pickled_code_in_vectors_or_weights_is_not_executed(data_directory, tmp_path):
    write_file(tmp_path / "unsafe.kv", pickle.dumps(CreatesFileWhenUnpickled()))
    torch.save({"conv1.weight": CreatesFileWhenUnpickled()}, "unsafe.pt")
    original_files = read_directory(tmp_path)
    for options in ({"vectors": "unsafe.kv", "stages": ["vectors"]}, {"weights": "unsafe.pt"}):
        with pytest.raises(RwmnError, match="unsafe"):
            extract(data_directory, "cache", **options)
    assert read_directory(tmp_path) == original_files
