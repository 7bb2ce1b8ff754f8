"""A story is a duplicate however its words are divided into cues, and shared boilerplate is not duplication."""

import json
import random
from itertools import batched
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model.data.deduplication import hash_texts, propagate_to_duplicates
from model.data.shingles import SHINGLE_WORDS, count_shingles, hash_shingles
from model.evaluate import evaluate
from model.train import train
from model.training.runs import SHINGLES_GROUP, Run
from pipeline.text.sentences import tokenize
from tests.model.conftest import create_text_cache

DROP_REASON = "the run learned from a copy of their movie"


def generate_lines(seed, line_count=40):
    generator = random.Random(seed)
    return [
        " ".join(f"w{generator.randrange(500)}" for _ in range(generator.randint(4, 10))) for _ in range(line_count)
    ]


def merge_cues(lines, group_size=2):
    return list(map(" ".join, batched(lines, group_size, strict=False)))


def split_cues(lines, word_count=3):
    return merge_cues(" ".join(lines).split(), word_count)


def find_duplicates_of_first(stories, videos=None):
    videos = videos or [""] * len(stories)
    signatures = [(hash_texts([video]), hash_texts(lines)) for video, lines in zip(videos, stories, strict=True)]
    shingles = [(hash_shingles(tokenize(" ".join(lines))),) for lines in stories]
    bitmasks = propagate_to_duplicates(signatures, [1] + [0] * (len(stories) - 1), shingles)
    return [index for index, bitmask in enumerate(bitmasks) if bitmask and index > 0]


def get_split(key):
    return "train" if key in ("m0", "m1", "m2", "m3") else "val"


@given(st.lists(st.sampled_from("ab"), max_size=60))
def test_each_distinct_window_has_one_hash(words):
    windows = {tuple(words[start : start + SHINGLE_WORDS]) for start in range(len(words) - SHINGLE_WORDS + 1)}
    assert count_shingles(hash_shingles(words)) == len(windows)


@pytest.mark.parametrize("resegment", [merge_cues, split_cues, lambda lines: split_cues(lines, 17)])
def test_duplicates_are_found_with_other_cue_boundaries(resegment):
    lines = generate_lines(0)
    edited = ["subtitles by someone", *lines[:10], *lines[11:30], "door closes", *lines[30:]]
    stories = [lines, generate_lines(1), resegment(lines), resegment(edited), resegment(lines[10:25])]
    assert find_duplicates_of_first(stories, list("abcde")) == [2, 3, 4]


@pytest.mark.parametrize("episode_count", [2, 30])
def test_a_theme_song_and_a_recap_are_not_duplication(episode_count):
    theme = generate_lines("theme", 20)
    episodes = [generate_lines(n - 1)[-10:] + theme + generate_lines(n) for n in range(episode_count)]
    assert find_duplicates_of_first([*episodes, merge_cues(episodes[0])]) == [episode_count]


def test_clips_that_are_mostly_a_theme_song_are_distinct():
    clips = [split_cues(generate_lines("theme", 30) + generate_lines(n, 3), 20 + n) for n in range(20)]
    assert find_duplicates_of_first(clips) == []


def test_a_short_story_is_not_a_duplicate_if_the_videos_differ():
    stories = [generate_lines(0, 4), merge_cues(generate_lines(0, 4))]
    assert find_duplicates_of_first(stories) == [1]
    assert find_duplicates_of_first(stories, ["first", "second"]) == []


def test_a_run_recognizes_a_deleted_movie_with_other_cues():
    stories = {f"m{n}": generate_lines(n) for n in range(8)}
    create_text_cache(Path("movies"), stories | {"merged": merge_cues(stories["m1"])}, get_split)
    assert train(model="longest", out="run").dropped == {DROP_REASON: 2}
    Path("movies/m0.srt").unlink()
    Path("movies/merged.srt").unlink()
    stories["split"] = split_cues(stories.pop("m0"))
    create_text_cache(Path("movies"), stories, get_split)
    result = evaluate("run")
    assert result.dropped == {DROP_REASON: 2}
    assert result.questions == 8
    assert json.loads(Path("run/run.json").read_text())["format"] == 3


def test_a_run_without_shingles_keeps_its_questions_until_the_cache_changes():
    stories = {f"m{n}": generate_lines(n) for n in range(8)}
    stories["merged"] = merge_cues(stories["m1"])
    create_text_cache(Path("movies"), stories, get_split)
    train(model="longest", out="run")

    def assign_folds():
        run = Run.load("run")
        del run.weights[SHINGLES_GROUP]
        return run.group_by_held_out_folds(["merged"])

    assert assign_folds() == {(0,): ["merged"]}
    create_text_cache(Path("movies"), stories | {"new": generate_lines(9)}, get_split)
    assert assign_folds() == {(): ["merged"]}
