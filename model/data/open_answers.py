"""Corpora with many short stories and with open answers, which are words: bAbI tasks and still images."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from model.data.corpus import AD_HOC_QUESTION_ID, Corpus
from model.data.deduplication import Signature, hash_texts
from model.data.shingles import Shingles
from pipeline.cache.format import get_images_shard, get_text_shard
from pipeline.errors import RwmnError
from pipeline.records import FACTS, Question, Story
from pipeline.runtime.digests import compute_digest

VALIDATION_BLOCK_SIZE = 8  # consecutive images
LEARNED_VECTORS = "learned with the model"


class OpenAnswerCorpus(Corpus):
    """Questions without choices. A model generates the words of each answer."""

    has_open_answers = True
    default_model = "dmn+"
    validation_fraction = 0.1

    @cached_property
    def reported_split(self) -> str:  # type: ignore[override]
        """The test split, or val if the test labels are withheld."""
        questions = chain.from_iterable(self.questions.values())
        has_test_labels = any(question.split == "test" and question.is_labelled for question in questions)
        return "test" if has_test_labels else "val"

    @cached_property
    def keys(self) -> set[str]:
        return set(self.questions)

    def require_training_shards(self, keys: Iterable[str]) -> None:
        self.cache.require_shards(self.list_shards(keys))

    def create_question(self, key: str, text: str, answers: Sequence[str]) -> Question:
        if answers:
            raise RwmnError("This run generates open answers, and takes no choices. Omit --answer.")
        return self.replace_story(Question(AD_HOC_QUESTION_ID, key, text), key)

    def format_answer(self, answer: Any) -> int | str:
        return ",".join(answer)

    def get_vocabulary(self) -> Iterable[str]:
        return ()

    def get_signature(self, key: str) -> Signature:
        """Return a signature that matches only identical content, as generated stories share most of their lines."""
        return hash_texts([self.get_content_digest(key)]), hash_texts([])

    def get_shingles(self, key: str) -> tuple[Shingles, ...]:
        return (b"",)

    def replace_story(self, question: Question, key: str | None) -> Question:
        """Return `question` with the story `key` as its context, or with no context if `key` is None."""
        if key is None:
            return replace(question, movie="", context_length=0, supporting=[])
        # A story's last question has all of its lines as context.
        reference = self.questions[key][-1] if key in self.questions else replace(question, movie=key)
        context_length = min(question.context_length, reference.context_length) or reference.context_length
        return replace(
            question,
            movie=reference.movie,
            context_start=reference.context_start,
            context_length=context_length,
            supporting=[],
        )


class BabiCorpus(OpenAnswerCorpus):
    """One bAbI task. A key identifies a story by the index of its first line, as in qa2/test/053992."""

    input_kind = "sentences"

    @cached_property
    def lines(self) -> list[str]:
        return self.cache.read_story(FACTS, self.task).lines

    def get_exclusion_reason(self, key: str, source: str | None = None) -> str | None:
        return None

    def list_shards(self, keys: Iterable[str], source: str | None = None) -> list[str]:
        return [get_text_shard(FACTS, self.task)]

    def resolve_key(self, name: str) -> str:
        if name not in self.questions:
            raise RwmnError(f"--movie {name}: no such story. Keys look like {min(self.questions)}.")
        return name

    def get_split(self, key: str) -> str:
        return key.split("/")[1]

    def select_validation_keys(self, keys: Iterable[str], *salt: object) -> list[str]:
        """Return the last stories of `keys`, as in the papers."""
        sorted_keys = sorted(keys)
        return sorted_keys[-self._get_validation_size(len(sorted_keys)) :]

    def get_content_digest(self, key: str) -> str:
        return compute_digest(self.cache.manifest.movies[self.task]["stories"], key)[:12]

    def get_feature_settings(self) -> dict[str, Any]:
        return {}

    def get_provenance(self) -> dict[str, Any]:
        return {"vectors": LEARNED_VECTORS, "backbone": None}

    def story(self, key: str | None, source: str | None = None) -> Story:
        assert key
        last_question = self.questions[key][-1]
        start_index = last_question.context_start
        line_count = last_question.context_length
        boundaries = [float(index) for index in range(line_count + 1)]  # line numbers serve as timestamps
        return Story(self.lines[start_index : start_index + line_count], boundaries[:-1], boundaries[1:])

    def _iterate_keyed_questions(self) -> Iterable[tuple[str, Question]]:
        for question in self.cache.questions:
            if question.movie == self.task:
                yield f"{question.movie}/{question.split}/{question.context_start:06}", question

    def _get_drop_reason(self, question: Question) -> str | None:
        return None


class ImageCorpus(OpenAnswerCorpus):
    """Still images. A key identifies one image."""

    input_kind = "grids"

    def get_exclusion_reason(self, key: str, source: str | None = None) -> str | None:
        manifest = self.cache.manifest
        has_failed = "image_error" in manifest.movies[key] or self.list_shards([key])[0] in manifest.failures
        return "their image failed in `features` (see `rwmn-cli status`)" if has_failed else None

    def list_shards(self, keys: Iterable[str], source: str | None = None) -> list[str]:
        return list({get_images_shard(self.cache.manifest.movies[key]["shard_index"]) for key in keys})

    def select_validation_keys(self, keys: Iterable[str], *salt: object) -> list[str]:
        """Return blocks of consecutive images. They often show one scene, so splitting them rewards memorization."""
        sorted_keys = sorted(keys, key=lambda key: (len(key), key))  # numeric order
        indices = range(len(sorted_keys))
        shuffled_indices = sorted(indices, key=lambda index: compute_digest(index // VALIDATION_BLOCK_SIZE, *salt))
        return [sorted_keys[index] for index in shuffled_indices[: self._get_validation_size(len(sorted_keys))]]

    def get_content_digest(self, key: str) -> str:
        return self.cache.manifest.movies[key].get("image_digest", key)

    def get_feature_settings(self) -> dict[str, Any]:
        return {"backbone weights": self.cache.settings.weights_digest}

    def get_provenance(self) -> dict[str, Any]:
        return {"vectors": LEARNED_VECTORS, "backbone": self.cache.settings.backbone}

    def _get_drop_reason(self, question: Question) -> str | None:
        if len(question.words) > 1:
            return "they have several answers"
        return super()._get_drop_reason(question)
