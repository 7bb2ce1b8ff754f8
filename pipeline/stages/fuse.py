"""The `fuse` stage: a movie's n × 4096 matrix, in which each row fuses a line's subshot and sentence."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pipeline.cache.format import FUSED_WIDTH, get_frames_shard, get_movie_shard, get_text_shard
from pipeline.cache.shards import ShardWriter, open_shard
from pipeline.stages.base import Job, JobsByShard, NetworkGetter, Stage, TaskCall
from pipeline.stages.state import CacheState


class FuseStage(Stage):
    name = "fuse"
    directory = "movie"
    dependencies = ("text", "frames")

    def list_jobs(self, state: CacheState, upstream: JobsByShard) -> Iterator[Job]:
        for key in state.entries:
            if frames_job := upstream.get(get_frames_shard(key)):
                # Only a movie whose video has failed can lack a text job.
                text_job = upstream.get(get_text_shard("subtitles", key), frames_job)
                settings = {
                    "text": text_job.fingerprint,
                    "frames": frames_job.fingerprint,
                    "fps": state.settings.fps,
                    "sketch_seed": state.settings.sketch_seed,
                }
                input_shards = (text_job.shard, frames_job.shard)
                yield Job(key, get_movie_shard(key), settings, input_shards, error=frames_job.error)

    def create_task(self, state: CacheState, job: Job, writer: ShardWriter, get_network: NetworkGetter) -> TaskCall:
        text_shard, frames_shard = job.input_shards
        return partial(fuse_movie, writer, state.cache / text_shard, state.cache / frames_shard)


def fuse_movie(writer: ShardWriter, text_path: Path, frames_path: Path) -> None:
    from pipeline.encoders.fusion import iter_fused_blocks

    with (
        open_shard(text_path, verify=False) as text,
        open_shard(frames_path, verify=False) as frames,
        writer.open_shard() as shard,
    ):
        line_count = len(text["start"])
        shard["start"] = text["start"][:]
        shard["end"] = text["end"][:]
        datasets = (
            shard.create_dataset("embedding", (line_count, FUSED_WIDTH), np.float32),
            shard.create_dataset("visual", (line_count, frames["features"].shape[1]), np.float32),
            shard.create_dataset("has_footage", (line_count,), bool),
        )
        start_index = 0
        for block in iter_fused_blocks(text, frames, writer.settings["fps"], writer.settings["sketch_seed"]):
            end_index = start_index + len(block[0])
            for dataset, rows in zip(datasets, block, strict=True):
                dataset[start_index:end_index] = rows.numpy()
            start_index = end_index


STAGE = FuseStage()
