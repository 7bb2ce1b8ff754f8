"""The `encode` stage: sentence embeddings of lines and questions, from a pretrained encoder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from pipeline.cache.format import get_encoded_shard
from pipeline.cache.manifest import Settings
from pipeline.cache.migrations import is_current_format_1_encoding
from pipeline.cache.shards import ShardWriter, write_strings
from pipeline.encoders.sentence import DeviceEncoder, list_question_texts, load_encoder, remove_prompts_digest
from pipeline.records import SOURCES
from pipeline.runtime.digests import compute_digest
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware

QUESTIONS = "questions"  # in place of a story source


class EncodeStage(Stage):
    name = "encode"
    directory = "encoded"
    model_option = "encoder"

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        if not state.settings.encoder:
            return

        def create_job(key: str, source: str, digest: str, text_count: int) -> Job:
            settings = {"story": digest, "weights": state.settings.encoder_digest}
            return Job(key, get_encoded_shard(source, key), settings, size=text_count or 1, source=source)

        for key, entry in state.entries.items():
            question_texts = _list_question_texts(state, key)
            for source in SOURCES:
                story = entry["stories"].get(source, {})
                # A model reads the story of every question, even one without words.
                if "digest" in story and (story.get("has_words") or question_texts):
                    yield create_job(key, source, story["digest"], story["lines"])
            if question_texts:
                yield create_job(key, QUESTIONS, compute_digest(question_texts), len(question_texts))

    def check_job(self, state: CacheState, job: Job) -> Job:
        has_prompts = job.settings["weights"] != remove_prompts_digest(job.settings["weights"])
        if job.state != "stale" or has_prompts:
            return job
        fingerprint = state.shards[job.shard]["fingerprint"]
        encoder = str(state.settings.encoder)
        if is_current_format_1_encoding(state.cache / job.shard, fingerprint, job.settings["story"], encoder):
            return replace(job, fingerprint=str(fingerprint), state="done", reason="")
        return job

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        name = str(settings.encoder)
        load_encoder(name, "cpu", settings.encoder_digest)  # raises before any job starts
        return lambda devices, core_count: DeviceEncoder(name, str(devices[0]), settings.encoder_digest)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        is_query = job.source == QUESTIONS
        texts = _list_question_texts(state, job.key) if is_query else state.read_story(job.key, job.source).lines
        return partial(write_embeddings, writer, texts, is_query, get_network)


def write_embeddings(
    writer: ShardWriter, texts: Sequence[str], is_query: bool, get_encoder: Callable[[], DeviceEncoder]
) -> None:
    distinct_texts = list(dict.fromkeys(texts))
    vectors = get_encoder().encode_texts(distinct_texts, is_query)
    with writer.open_shard() as shard:
        write_strings(shard, "texts", distinct_texts)
        shard["vectors"] = vectors


def _list_question_texts(state: CacheState, key: str) -> list[str]:
    questions = (question for question in state.questions.get(key, ()) if question.choices)
    return [text for question in questions for text in list_question_texts(question)]


STAGE = EncodeStage()
