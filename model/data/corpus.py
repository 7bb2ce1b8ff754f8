"""One task's view of a feature cache: its questions by movie, and its stories, loaded within a memory budget."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from model.data.context import RunContext, TensorCache
from model.data.deduplication import Signature, hash_texts
from model.data.shingles import Shingles, hash_shingles
from pipeline.cache.format import FUSED_WIDTH, PENDING, get_movie_shard, get_pictures_shard, get_text_shard
from pipeline.cache.reader import Cache
from pipeline.encoders.sentence import encode_texts, remove_prompts_digest
from pipeline.errors import RwmnError
from pipeline.records import Question, Story
from pipeline.runtime.digests import compute_digest
from pipeline.text.sentences import tokenize

ESTIMATED_BYTES_PER_LINE = 200
MAX_VALIDATION_MOVIES = 1000  # more would hardly change the best epoch, and are better spent on training
AD_HOC_QUESTION_ID = "asked"  # of a question given to `ask`

# A model's inputs, each with one row per question. Tensors are moved to the device, and arrays stay on the host.
Columns = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Corpus:
    """Movies and multiple-choice questions. A movie key of None means no story, for the question-only control."""

    cache: Cache
    task: str
    sources: list[str]
    allows_video: bool = True
    context: RunContext = field(default_factory=RunContext)
    _signatures: dict[str, Signature] = field(default_factory=dict, init=False, repr=False)
    _shingles: dict[str, tuple[Shingles, ...]] = field(default_factory=dict, init=False, repr=False)
    _latest_values: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    has_open_answers = False  # whether answers are words, and not choices
    default_model = "rwmn"
    input_kind = "rows"  # how a story is represented: rows, sentences or grids
    reported_split = "val"
    validation_fraction = 0.15  # of the training movies

    def with_context(self, **changes: Any) -> Self:
        """Return a corpus whose context has `changes`, and which shares the data that this one has loaded."""
        corpus = copy(self)
        object.__setattr__(corpus, "context", replace(self.context, **changes))
        return corpus

    @cached_property
    def source(self) -> str:
        """The primary story source, for models that read only one."""
        return self.sources[0]

    @cached_property
    def uses_video(self) -> bool:
        return self.allows_video and self.task == "video"

    @cached_property
    def has_fused_rows(self) -> bool:
        return self.uses_video and self.cache.settings.frames  # `index` computes only keyframes

    @cached_property
    def questions(self) -> dict[str, list[Question]]:
        """The usable questions, by story key."""
        questions: dict[str, list[Question]] = {}
        for key, question in self._iterate_keyed_questions():
            if not self._get_drop_reason(question):
                questions.setdefault(key, []).append(question)
        return questions

    @cached_property
    def dropped_question_counts(self) -> Counter[tuple[str | None, str]]:
        """The number of unusable questions, by split and reason."""
        counts: Counter[tuple[str | None, str]] = Counter()
        for _, question in self._iterate_keyed_questions():
            if reason := self._get_drop_reason(question):
                counts[question.split, reason] += 1
        return counts

    @cached_property
    def keys(self) -> set[str]:
        """The keys of the movies that the task can use, including those without questions."""
        return {key for key in self.cache.manifest.movies if not self.get_exclusion_reason(key)}

    @cached_property
    def _host_cache(self) -> TensorCache:
        return self.context.create_host_cache()

    def get_cached[T](self, key: Hashable, compute: Callable[[], T], count_bytes: Callable[[T], float]) -> T:
        """Return the result of `compute`, cached under `key` for all folds and controls if it fits the budget."""
        return self._host_cache.get(key, compute, count_bytes)

    def get_latest[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Like `get_cached`, for a value that only consecutive calls share. It replaces the value of any other key."""
        if key not in self._latest_values:
            self._latest_values.clear()
            self._latest_values[key] = compute()
        return self._latest_values[key]

    def get_labelled_questions(self, *splits: str) -> dict[str, list[Question]]:
        """Return the labelled questions of `splits` by story key, in key order."""
        questions_by_key = {}
        for key in sorted(key for key in self.questions if self.get_split(key) in splits):
            labelled_questions = [question for question in self.questions[key] if question.is_labelled]
            if labelled_questions:
                questions_by_key[key] = labelled_questions
        return questions_by_key

    def get_exclusion_reason(self, key: str, source: str | None = None) -> str | None:
        """Return why the task cannot use the questions of the movie `key`, or None if it can."""
        entry = self.cache.manifest.movies[key]
        source = source or self.source
        is_video_task = self.task == "video"
        if is_video_task and not has_video(entry):
            return "their movie has no video"
        if source not in entry["stories"] or not (is_video_task or has_story_words(entry, source)):
            return f"their movie has no {source}"
        if any(shard in self.cache.manifest.failures for shard in self.list_shards([key], source)):
            return "their movie failed in `features` (see `rwmn-cli status`)"
        return None

    def list_shards(self, keys: Iterable[str], source: str | None = None) -> list[str]:
        """Return the paths, relative to the cache, of the shards that the task reads for the movies `keys`."""
        has_only_keyframes = self.cache.settings.pictures and not self.has_fused_rows
        get_video_shard = get_pictures_shard if has_only_keyframes else get_movie_shard
        shards = []
        for key in keys:
            shards.append(get_text_shard(source or self.source, key))
            if self.uses_video:
                shards.append(get_video_shard(key))
        return shards

    def require_training_shards(self, keys: Iterable[str]) -> None:
        """Raise if a shard is missing that would be read only during training. Stories are read before it."""
        if self.uses_video:
            self.cache.require_shards(self.list_shards(keys))

    def create_question(self, key: str, text: str, answers: Sequence[str]) -> Question:
        """Return a new question on the story `key`, with `answers` as its choices."""
        choices = [answer.strip() for answer in answers]
        if choices and not any(choices):
            raise RwmnError("Every --answer is empty.")
        return Question(AD_HOC_QUESTION_ID, key, text, choices)

    def format_answer(self, answer: Any) -> int | str:
        """Return a model's answer in the format of a predictions file."""
        return int(answer)

    def get_vocabulary(self) -> Iterable[str]:
        """Return the words that have a pretrained vector."""
        return self.cache.encoder(self.source).index

    def resolve_key(self, name: str) -> str:
        """Return the key of the movie whose key or title is `name`."""
        return self.cache.resolve_key(name)

    def get_split(self, key: str) -> str:
        return self.cache.manifest.movies[key]["split"]

    def select_validation_keys(self, keys: Iterable[str], *salt: object) -> list[str]:
        """Return the validation set, for early stopping: a pseudorandom subset of `keys` that `salt` determines."""
        shuffled_keys = sorted(keys, key=lambda key: compute_digest(key, *salt))
        return shuffled_keys[: self._get_validation_size(len(shuffled_keys))]

    def get_content_digest(self, key: str) -> str:
        """Return a digest of the movie's content, which survives a rename, or of `key` while hashing is pending."""
        entry = self.cache.manifest.movies[key]
        story_digest = entry["stories"].get(self.source, {}).get("digest", PENDING)
        content = entry["video_digests"] or story_digest
        is_pending = content == PENDING or PENDING in entry["video_digests"].values()
        return compute_digest(key if is_pending else content)

    def get_signature(self, key: str) -> Signature:
        """Return the hashes by which duplicates of the movie are detected."""
        if key not in self._signatures:
            entry = self.cache.manifest.movies[key]
            video_digests = list(entry["video_digests"].values())
            if entry.get("quick_digest"):
                video_digests.append(entry["quick_digest"])
            signature = [hash_texts(key if digest == PENDING else digest for digest in video_digests)]
            for source in self.sources:
                signature.append(hash_texts(" ".join(tokenize(line)) for line in self.story(key, source).lines))
            self._signatures[key] = tuple(signature)
        return self._signatures[key]

    def get_shingles(self, key: str) -> tuple[Shingles, ...]:
        """Return the word shingles of each of the movie's stories."""
        if key not in self._shingles:
            stories = (self.story(key, source) for source in self.sources)
            self._shingles[key] = tuple(hash_shingles(tokenize("\n".join(story.lines))) for story in stories)
        return self._shingles[key]

    def get_feature_settings(self) -> dict[str, Any]:
        """Return the settings that another cache must share with this one for a run's weights to be valid on it."""
        settings = self.cache.settings
        features: dict[str, Any] = {
            f"{source} vectors": self.cache.get_vectors_fingerprint(source) for source in self.sources
        }
        if self.has_fused_rows:
            features["sketch"] = settings.sketch_seed
            features["backbone weights"] = settings.weights_digest
            features["frame rate"] = settings.fps
        return features

    def get_provenance(self) -> dict[str, Any]:
        """Return descriptions of the word vectors and the image backbone, to print with a result."""
        settings = self.cache.settings
        sources_with_words = [source for source in self.sources if self.cache.encoder(source).index]
        if sources_with_words:
            vectors = settings.describe_vectors(sources_with_words)
        else:
            vectors = "none, as the stories have no words"
        backbone = settings.backbone if self.has_fused_rows else settings.pictures
        return {"vectors": vectors, "backbone": backbone if self.uses_video else None}

    def get_line_count(self, key: str) -> int:
        return self.cache.manifest.movies[key]["stories"][self.source]["lines"]

    def story(self, key: str | None, source: str | None = None) -> Story:
        """Return the movie's story from `source`, or one empty line if there is none."""
        if key is None or (source not in (None, self.source) and self.get_exclusion_reason(key, source)):
            return Story([""], [0.0], [0.0])
        source = source or self.source
        read_story = partial(self.cache.read_story, source, key)
        return self.get_cached((source, key), read_story, lambda story: ESTIMATED_BYTES_PER_LINE * len(story.lines))

    def rows(self, key: str | None) -> Tensor:
        """Return the story as a matrix with one row per line: (lines, 4096) with video, and otherwise (lines, d)."""
        if self.uses_video and not self.has_fused_rows:
            raise RwmnError(f"This model needs the fused rows. Add them: rwmn-cli features --cache {self.cache.path}")
        if not self.uses_video:
            return self.read_text_rows(key)
        return torch.zeros(1, FUSED_WIDTH) if key is None else torch.from_numpy(self.cache.read_fused(key))

    def read_text_rows(self, key: str | None) -> Tensor:
        """Return the embeddings (lines, d) of the story's lines, even on a task with video."""
        if key is None:
            return torch.zeros(1, self.cache.encoder(self.source).width)
        return torch.from_numpy(self.cache.read_sentences(self.source, key))

    def encode_questions(self, questions: Sequence[Question], use_idf: bool = False) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the questions, (b, d), and of their choices, (b, choices, d).

        They use the word vectors of the story's lines. With `use_idf`, words are weighted by their IDF.
        """
        encoded = self.cache.encoder(self.source).encode(tokenize_questions(questions), use_idf)
        vectors = torch.from_numpy(encoded).unflatten(0, (len(questions), -1))  # (b, 1 + choices, d)
        return vectors[:, 0], vectors[:, 1:]

    def get_sentence_embeddings(self, source: str, key: str, texts: Sequence[str]) -> Tensor:
        """Return the embeddings of `texts`, from a movie's story or questions. Uncached texts are encoded now."""
        settings = self.cache.settings
        if not settings.encoder:
            raise RwmnError(f"The run needs --encoder, which {self.cache.path} was not made with.")
        encoder_digest = self.context.encoder_digest or settings.encoder_digest
        if encoder_digest == settings.encoder_digest:
            embeddings = self.cache.read_sentence_embeddings(source, key)
        elif encoder_digest == remove_prompts_digest(settings.encoder_digest):
            embeddings = {}  # the run was trained without the prompts that the cache's vectors have
        else:
            raise RwmnError(
                f"The run needs --encoder with the weights and prompts that it was trained with, and {self.cache.path} "
                f"was made with others ({settings.encoder}). Run `features` with the run's encoder, or train again."
            )
        new_texts = [text for text in dict.fromkeys(texts) if text not in embeddings]
        if new_texts:
            vectors = encode_texts(
                settings.encoder, new_texts, encoder_digest=encoder_digest, is_query=source == "questions"
            )
            embeddings |= zip(new_texts, vectors, strict=True)
        return torch.from_numpy(np.stack([embeddings[text] for text in texts]).astype(np.float32))

    def _get_validation_size(self, key_count: int) -> int:
        return min(max(1, round(self.validation_fraction * key_count)), MAX_VALIDATION_MOVIES)

    def _iterate_keyed_questions(self) -> Iterable[tuple[str, Question]]:
        """Yield each of the task's questions, usable or not, with the key of its story."""
        return ((question.movie, question) for question in self.cache.questions)

    def _get_drop_reason(self, question: Question) -> str | None:
        """Return why the task cannot use `question`, or None. Results report these strings as the keys of `dropped`."""
        if self.task == "video" and not question.on_video:
            return "they list no video clips"
        movie_split = self.get_split(question.movie)
        if question.split != movie_split:
            return f"their movie is in {movie_split}"
        return self.get_exclusion_reason(question.movie)


def has_video(manifest_entry: Mapping[str, Any]) -> bool:
    """Return True if the movie has a video file, even an unreadable one."""
    return bool(manifest_entry["video_digests"]) or "video_error" in manifest_entry


def has_story_words(manifest_entry: Mapping[str, Any], source: str) -> bool:
    """Return False if the movie's story from `source` is known to have no words."""
    return bool(manifest_entry["stories"][source].get("has_words", True))


def tokenize_questions(questions: Sequence[Question], min_choice_count: int = 0) -> list[list[str]]:
    """Return the tokens of each question followed by those of its choices, which are padded to a common count."""
    choice_count = max(min_choice_count, *(len(question.choices) for question in questions))
    return [tokenize(text) for question in questions for text in (question.text, *_pad_choices(question, choice_count))]


def get_choice_mask(questions: Sequence[Question]) -> Tensor:
    """Return a (b, choices) mask that is False for padding and for empty choices."""
    choice_count = max(len(question.choices) for question in questions)
    rows = [[bool(choice) for choice in _pad_choices(question, choice_count)] for question in questions]
    return torch.from_numpy(np.array(rows, bool))


def _pad_choices(question: Question, choice_count: int) -> list[str]:
    padding = [""] * (choice_count - len(question.choices))
    return [*question.choices, *padding]
