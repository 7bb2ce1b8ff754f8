"""Fixtures for the tests that use a trained run."""

import shutil
from functools import cache
from pathlib import Path

import pytest

from model.train import train


@cache  # pytest instantiates an imported fixture once per importing module
def _train_matcher(cache_directory, run_directory):
    return Path(train(cache_directory, model="matcher", out=run_directory).run)


@pytest.fixture
def matcher_run(synthetic_movieqa, tmp_path_factory):
    """The directory of a `matcher` run on `synthetic_movieqa`. Tests must not modify it."""
    return _train_matcher(synthetic_movieqa / "features", tmp_path_factory.getbasetemp() / "matcher-run")


@pytest.fixture
def dataset_copy(synthetic_movieqa, tmp_path):
    """A modifiable copy of `synthetic_movieqa`, with `data` and `features`."""
    return shutil.copytree(synthetic_movieqa, tmp_path / "copy")
