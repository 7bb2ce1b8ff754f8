"""The tasks that a feature cache supports, and the corpus of each."""

from collections.abc import Sequence

from model.data.context import RunContext
from model.data.corpus import Corpus, has_story_words, has_video
from model.data.open_answers import BabiCorpus, ImageCorpus
from model.registry import BABI_TASKS, IMAGE_TASK, TASKS
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError
from pipeline.records import FACTS


def list_available_tasks(cache: Cache) -> list[str]:
    """Return the tasks for which the data set has sources, whether or not their shards have been computed."""
    movies = cache.manifest.movies
    entries = movies.values()
    sources = {source for entry in entries for source in entry["stories"] if has_story_words(entry, source)}
    tasks = []
    for task, allowed_sources in TASKS.items():
        is_available = any(map(has_video, entries)) if task == "video" else not sources.isdisjoint(allowed_sources)
        if is_available:
            tasks.append(task)
    if any("image_digest" in entry for entry in entries):
        tasks.append(IMAGE_TASK)
    tasks += [task for task in BABI_TASKS if task in movies and FACTS in movies[task]["stories"]]
    return tasks


def load_corpus(
    cache: Cache,
    task: str | None = None,
    allows_video: bool = True,
    sources: Sequence[str] = (),
    context: RunContext | None = None,
) -> Corpus:
    """Return the corpus of `task`, by default the first available. `sources` defaults to all that the task allows."""
    available_tasks = list_available_tasks(cache)
    task = task or next(iter(available_tasks), "subtitles")
    if task not in available_tasks:
        task_list = ", ".join(available_tasks) or "none"
        raise RwmnError(f"{cache.path} has no stories for --task {task}. Available tasks: {task_list}.")
    context = context or RunContext()
    if task == IMAGE_TASK:
        return ImageCorpus(cache, task, [IMAGE_TASK], context=context)
    if task in BABI_TASKS:
        return BabiCorpus(cache, task, [FACTS], context=context)
    # Each story source is also the name of a task.
    sources = sources or [source for source in TASKS[task] if source in available_tasks or task == "video"]
    return Corpus(cache, task, list(sources), allows_video, context)
