"""A run is never scored on a training or validation movie, or on a duplicate of one under another key."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model.data.deduplication import hash_texts, propagate_to_duplicates
from model.data.tasks import load_corpus
from model.evaluate import evaluate
from model.train import train
from model.training.runs import SIGNATURES_GROUP, Run
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from tests.model.conftest import create_text_cache

DROP_REASON = "the run learned from a copy of their movie"
STORIES = {f"m{movie}": [f"Line {line} of movie {movie}." for line in range(20)] for movie in range(8)}
DATA_DIRECTORY = Path("movies")


def get_split(key):
    return "train" if key in ("m0", "m1", "m2", "m3") else "val"


def edit_story(lines, replaced_count):
    """Return `lines` with other case and punctuation, and with `replaced_count` of them replaced."""
    reformatted_lines = [line.upper().rstrip(".") for line in lines[replaced_count:]]
    return reformatted_lines + [f"New {replaced_count} {index} is here" for index in range(replaced_count)]


def create_signature(videos, lines):
    return hash_texts(map(str, videos)), hash_texts(map(str, lines))


def are_duplicates(first, second):
    """Compare two movies, each given as (videos, lines)."""
    return propagate_to_duplicates([create_signature(*first), create_signature(*second)], [1, 0]) == [1, 1]


def share_most_lines(first, second):
    shorter_length = min(len(first), len(second))
    return shorter_length > 0 and 5 * len(first & second) >= 4 * shorter_length


def replace_first_movie(new_stories):
    """Delete the movie m0, add `new_stories`, and update the cache."""
    (DATA_DIRECTORY / "m0.srt").unlink()
    remaining_stories = {key: lines for key, lines in STORIES.items() if key != "m0"}
    create_text_cache(DATA_DIRECTORY, remaining_stories | new_stories, get_split)


@given(st.lists(st.frozensets(st.integers(0, 12)), min_size=1, max_size=12))
def test_duplicates_match_a_pairwise_comparison(stories):
    indices = range(len(stories))
    expected = [
        sum(1 << other for other in indices if other == index or share_most_lines(stories[index], stories[other]))
        for index in indices
    ]
    signatures = [create_signature([], story) for story in stories]
    assert propagate_to_duplicates(signatures, [1 << index for index in indices]) == expected


def test_a_shared_video_or_a_long_shared_story_is_a_duplicate():
    assert are_duplicates(([1, 2], range(5)), ([2], range(5, 9)))
    assert are_duplicates(([1], range(30)), ([2], range(15)))


def test_a_short_shared_story_is_not_a_duplicate_if_the_videos_differ():
    assert are_duplicates(([1], range(5)), ([], range(5)))
    assert not are_duplicates(([1], range(5)), ([2], range(5)))
    signatures = [create_signature([index], [0, 1, 2, 3, index if index % 2 else 0]) for index in range(300)]
    signatures.append(create_signature([], range(4)))
    bitmasks = [0] * 300 + [1]
    assert propagate_to_duplicates(signatures, bitmasks) == bitmasks


def test_duplicates_are_excluded_and_counted():
    variants = {
        "duplicate": edit_story(STORIES["m0"], 4),
        "distinct": edit_story(STORIES["m1"], 5),
        "excerpt": STORIES["m2"][:6],
    }
    create_text_cache(DATA_DIRECTORY, STORIES | variants, get_split)
    result = train(model="longest")
    assert result.questions == 10
    assert result.dropped == {DROP_REASON: 4}


def test_a_duplicate_in_another_fold_is_excluded():
    backups = {f"backup/{key}x": lines for key, lines in STORIES.items()}
    create_text_cache(DATA_DIRECTORY, STORIES | backups, get_split)
    result = train(model="longest", folds=2)
    development_keys = Run.load(result.run).record.folds[0].development_keys
    same_fold_count = sum((key in development_keys) == (f"backup/{key}x" in development_keys) for key in STORIES)
    assert result.questions == 4 * same_fold_count
    assert result.dropped == {DROP_REASON: 32 - 4 * same_fold_count}


def test_training_is_refused_if_every_held_out_movie_is_a_duplicate():
    create_text_cache(DATA_DIRECTORY, {f"m{index}": STORIES[f"m{index % 4}"] for index in range(8)}, get_split)
    with pytest.raises(RwmnError, match="or on a duplicate"):
        train(model="longest", out="run")
    assert not Path("run").exists()


def test_a_renamed_and_edited_training_movie_is_excluded():
    create_text_cache(DATA_DIRECTORY, STORIES, get_split)
    train(model="longest", out="run")
    replace_first_movie({"new": edit_story(STORIES["m0"], 2)})
    assert evaluate("run").dropped == {DROP_REASON: 2}


def test_a_run_without_signatures_detects_duplicates_of_movies_in_the_cache():
    create_text_cache(DATA_DIRECTORY, STORIES, get_split)
    train(model="longest", out="run")
    replace_first_movie(
        {"renamed": STORIES["m0"], "a": edit_story(STORIES["m0"], 2), "b": edit_story(STORIES["m1"], 2)}
    )
    run = Run.load("run")
    del run.weights[SIGNATURES_GROUP]
    assert run.group_by_held_out_folds(["renamed", "a", "b", "m5"]) == {(): ["renamed", "a", "b"], (0,): ["m5"]}


def test_pending_video_digests_do_not_match_each_other(text_cache):
    manifest_path = shutil.copytree(text_cache, Path("features")) / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    for entry in manifest["movies"].values():
        entry["video_digests"] = {"film": "pending"}
    manifest_path.write_text(json.dumps(manifest))
    corpus = load_corpus(Cache("features"), "subtitles")
    assert len({corpus.get_content_digest(key) for key in corpus.keys}) == 30
    assert len({corpus.get_signature(key)[0] for key in corpus.keys}) == 30
