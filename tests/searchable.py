"""A small cache to search: the subtitles of three movies, one of which has a video."""

import pytest

from pipeline.extract import index
from tests.inputs import format_srt, write_file, write_video
from tests.pretrained import write_encoder

CUES = {
    "S01/harbour": [
        (1, 2, "The ship sails at dawn."),
        (20, 21, "Ann hides the key under the mat."),
        (40, 41, "Is the door red?"),
        (41.5, 43, "The red door."),
        (43, 44, "Hmm."),
        (44, 45, "A door, yes."),
        (90, 91, "Shut the door."),
    ],
    "road": [(3, 4, "Get in the car."), (10, 11, "Bob finds the map."), (30, 31, '=cmd|"<b>&" doctor')],
    "quiet": [(0, 1, "Who is there?"), (5, 6, "A green hat and a blue coat.")],
}


def write_movies(directory):
    for key, cues in CUES.items():
        write_file(directory / f"{key}.srt", format_srt(cues))
    write_video(directory / "road.mp4", 12, rate=10)
    return directory


def index_movies(root, **flags):
    """Index `root`/films into `root`/features, by default with a tiny sentence encoder and no other model."""
    vectors_path = write_file(root / "vectors.txt", "key 1 2\nmap 2 1\n")
    encoder_directory = root / "encoder"
    if not encoder_directory.exists():
        write_encoder(encoder_directory)
    default_flags = {"encoder": encoder_directory, "speech": "none", "pictures": "none"}
    summary = index(root / "films", root / "features", vectors=vectors_path, **default_flags | flags)
    assert summary.ok, summary
    return summary


@pytest.fixture(scope="session")
def indexed_cache(tmp_path_factory):
    """The path of the indexed cache of `CUES`. Tests must not modify it."""
    root = tmp_path_factory.mktemp("indexed")
    write_movies(root / "films")
    index_movies(root)
    return root / "features"
