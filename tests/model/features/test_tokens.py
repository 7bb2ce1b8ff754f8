"""Match codes and stem bags, against a direct reading of the text."""

import random
from itertools import pairwise

import numpy as np
import pytest

from model.features import tokens
from model.features.slots import SlotMemory
from pipeline.records import Question
from pipeline.text.sentences import WordVectors

WORDS = ["ann", "bob", "cat", "dog", "elk", "fox", "gnu", "hen", "ink", "jam", "kit", "log"]
VECTORS = WordVectors(WORDS[:8], np.arange(80, 0, -10), np.eye(8, dtype=np.float32))


def create_story(generator, line_count):
    """Return the speaker, or None, and the words of each line."""
    return [(generator.choice([None, *WORDS[:3]]), generator.choices(WORDS[:-1], k=2)) for _ in range(line_count)]


def compute_expected_code(story, stride, slot_index, text, offset):
    word = text[offset]
    slots = [story[start : start + stride] for start in range(0, len(story), stride)]
    lines_by_slot = [[[speaker, *words] if speaker else words for speaker, words in slot] for slot in slots]
    distances = [abs(index - slot_index) for index, lines in enumerate(lines_by_slot) if any(word in x for x in lines)]
    code = max(0, tokens.MAX_PROXIMITY - min(distances, default=99))
    if any(speaker == word for speaker, _ in slots[slot_index]):
        code += tokens.SPEAKER_FLAG
    if offset and any((text[offset - 1], word) in pairwise(line) for line in lines_by_slot[slot_index]):
        code += tokens.BIGRAM_FLAG
    return code


@pytest.mark.parametrize(("line_count", "stride"), [(1, 1), (3, 1), (25, 1), (40, 3)])
def test_match_codes_give_the_proximity_speakers_and_bigrams(line_count, stride):
    generator = random.Random(line_count)
    story = create_story(generator, line_count)
    lines = [(f"{speaker}: " if speaker else "") + " ".join(words) for speaker, words in story]
    texts = [generator.choices(WORDS, k=length) for length in (6, 1, 4, 3)]
    question = Question("q", "movie", " ".join(texts[0]), [" ".join(text) for text in texts[1:]])
    slots = SlotMemory(lines, VECTORS, "en", [[3, stride, 1]])

    encoded = tokens.encode_question_tokens([question], lines, slots, tokens.Vocabulary(VECTORS, "en", 4))

    for text_index, text in enumerate(texts, 1):
        expected_codes = [
            [compute_expected_code(story, stride, slot_index, text, offset) for slot_index in range(slots.slot_count)]
            for offset in range(len(text))
        ]
        assert encoded.match_codes[encoded.text_indices == text_index].tolist() == expected_codes


def test_frequent_stems_have_their_rank_as_id_and_others_are_hashed():
    ids = tokens.Vocabulary(VECTORS, "en", 2).get_ids(["bob", "ann", "cat", "unseen", "cat"]).tolist()
    assert ids[:2] == [2, 1]
    assert all(2 < stem_id <= 2 + tokens.HASH_BUCKET_COUNT for stem_id in ids[2:])
    assert ids[2] == ids[4] != ids[3]


def test_a_bag_has_the_distinct_stems_of_its_slot():
    slots = SlotMemory(["ann bob", "", "bob cats", "dog"], VECTORS, "en", [[3, 2, 1]])
    bags = tokens.build_stem_bags(slots, tokens.Vocabulary(VECTORS, "en", 8))
    assert [sorted(bag.tolist()) for bag in bags.ids.split(bags.sizes.tolist())] == [[1, 2, 3], [4]]
