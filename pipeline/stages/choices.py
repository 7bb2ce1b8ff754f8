"""The `choices` stage: each movie's questions and choices, embedded by the model that embedded its keyframes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from pipeline.cache.format import get_choices_shard, get_pictures_shard
from pipeline.cache.manifest import Settings
from pipeline.cache.shards import ShardWriter, write_strings
from pipeline.runtime.digests import compute_digest
from pipeline.stages import pictures
from pipeline.stages.base import Job, JobsByShard, NetworkFactory, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState, Hardware

if TYPE_CHECKING:
    from pipeline.encoders.image_text import ImageTextEncoder


class ChoicesStage(Stage):
    name = "choices"
    directory = "choices"
    dependencies = ("pictures",)
    model_option = "pictures"

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        for key in state.entries:
            if get_pictures_shard(key) in upstream and (texts := _list_texts(state, key)):
                settings = {"questions": compute_digest(texts), "weights": state.settings.pictures_digest}
                yield Job(key, get_choices_shard(key), settings, size=len(texts))

    def prepare_network(self, settings: Settings, hardware: Hardware) -> NetworkFactory:
        return pictures.STAGE.prepare_network(settings, hardware)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        return partial(embed_choices, writer, _list_texts(state, job.key), get_network)


def embed_choices(writer: ShardWriter, texts: list[str], get_model: Callable[[], ImageTextEncoder]) -> None:
    with writer.open_shard() as shard:
        write_strings(shard, "texts", texts)
        shard["vectors"] = get_model().embed_texts(texts)


def _list_texts(state: CacheState, key: str) -> list[str]:
    questions = [question for question in state.questions.get(key, ()) if question.choices]
    return sorted({text for question in questions for text in (question.text, *question.choices)})


STAGE = ChoicesStage()
