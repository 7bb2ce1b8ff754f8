import base64
import csv
import html
import io
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from model.retrieval import image_search, line_ranking
from model.search import search
from pipeline.cache.reader import Cache
from pipeline.cache.shards import ShardWriter, open_shard, write_strings
from pipeline.encoders.image_text import embed_texts
from pipeline.errors import RwmnError
from pipeline.extract import extract
from pipeline.media.probe import probe_video
from pipeline.runtime.digests import compute_digest
from tests.inputs import format_srt, read_arrays, read_directory, read_timestamp, run_ffmpeg, write_file
from tests.pretrained import WORDS, write_encoder, write_image_text
from tests.searchable import index_movies, indexed_cache, write_movies  # noqa: F401

# ruff: noqa: F811

TEXT_SEARCH_SCRIPT = """
import sys
from model.search import search
print(search("automobile", sys.argv[1], within="words"))
assert not {"torch", "transformers", "scipy"} & set(sys.modules)
"""


def find_hits(query, cache="features", **flags):
    return search(query, cache, **flags).results[0].hits


def find_texts(query, cache="features", **flags):
    return [hit.text for hit in find_hits(query, cache, **flags)]


def test_stems_and_synonyms_match_and_unrelated_queries_do_not(indexed_cache, cli):
    write_file(Path("queries.txt"), "sailing ships\r\n\r\nautomobile\r\nwon election\r\n???\r\n".encode("utf-16"))
    results = cli("search", "--queries", "queries.txt", "--cache", indexed_cache, "--json")["results"]
    assert [result["query"] for result in results] == ["sailing ships", "automobile", "won election", "???"]
    ship_hits, car_hits, *unrelated_hits = (result["hits"] for result in results)
    expected = {"movie": "S01/harbour", "source": "subtitles", "start": 1, "end": 2, "text": "The ship sails at dawn."}
    assert expected.items() <= ship_hits[0].items()
    assert 0 < ship_hits[0]["score"] <= 1
    assert car_hits[0]["text"] == "Get in the car."
    assert car_hits[0]["film"] == str(indexed_cache.parent / "films/road.mp4")
    assert unrelated_hits == [[], []]
    assert "Nothing matches: won election" in cli("search", "won election", "--cache", indexed_cache)


def test_adjacent_matches_merge_into_one_hit(indexed_cache):
    first, second = find_hits("red door", indexed_cache, movies="harbour")
    assert (first.start, first.end, first.text, first.span) == (41.5, 43, "The red door.", [40, 45])
    assert [neighbour.start for neighbour in first.neighbours] == [40, 44]
    assert (second.text, second.neighbours) == ("Shut the door.", [])  # the next line, but 45 s later
    assert find_hits("red door", indexed_cache, movies="harbour", top=1) == [first]
    assert not find_hits("red door", indexed_cache, movies=["road"])


def test_sentences_of_one_row_keep_their_story_order(tmp_path):
    sentences = ["Ann has a red hat.", "The big red door opens.", "Bob shuts a door."]
    write_file(tmp_path / "films/story.txt", " ".join(sentences))
    index_movies(tmp_path, encoder="none")
    (hit,) = find_hits("big red door opens")
    assert {neighbour.start for neighbour in hit.neighbours} == {hit.start}
    texts = [neighbour.text for neighbour in hit.neighbours]
    texts.insert(hit.best_index, hit.text)
    assert texts == sentences


def test_hits_report_their_source_and_plot_row(synthetic_movieqa):
    cache = synthetic_movieqa / "features"
    plot_lines = (synthetic_movieqa / "data/story/split_plot/tt03.split.wiki").read_text().split("\n")
    output = search(plot_lines[2], cache, movies="tt03", source="plot")
    hit = output.results[0].hits[0]
    assert (hit.source, hit.start, hit.end, hit.text, hit.location) == ("plot", 2, 3, plot_lines[2], "line 3")
    assert "not meaning" in output.notes[0]
    assert "rwmn-cli index" in output.notes[0]
    assert {hit.source for hit in find_hits("violin", cache, top=200)} == {"subtitles", "dvs", "script", "plot"}


def test_the_stored_index_and_candidate_selection_match_an_exhaustive_search(tmp_path, monkeypatch):
    rng = random.Random(0)
    for key in "abc":
        cues = [(9 * row, 9 * row + 1, " ".join(rng.sample(WORDS, 5))) for row in range(300)]
        write_file(tmp_path / f"films/{key}.srt", format_srt(cues))
    write_file(tmp_path / "films/d.txt", "The red door. " * 200)
    index_movies(tmp_path)
    queries = [" ".join(rng.sample(WORDS, 4)) for _ in range(20)]
    output = search(queries, top=1, source="subtitles")
    assert all(result.hits for result in output.results)

    monkeypatch.setattr(line_ranking, "MIN_CANDIDATES", 1000)
    write_file(tmp_path / "features/search/words.h5", "damaged")
    assert search(queries, top=1, source="subtitles") == output


def test_stale_shards_are_never_searched(tmp_path):
    write_movies(tmp_path / "films")
    index_movies(tmp_path)
    assert not any(stage.computed for stage in index_movies(tmp_path).stages.values())

    write_file(tmp_path / "films/quiet.srt", format_srt([(0, 1, "A blue automobile.")]))
    extract(None, stages=["vectors"])
    output = search("green hat")
    assert not output.results[0].hits
    assert "not ready: quiet" in output.notes[0]

    extract(None, stages=["text"])
    output = search("automobile")
    assert {hit.movie for hit in output.results[0].hits} == {"quiet", "road"}
    assert "matched in quiet" in output.notes[0]

    assert len(index_movies(tmp_path).stages["encode"].computed) == 1
    assert "A blue automobile." in find_texts("car")
    assert not search("car", within="words").notes

    (tmp_path / "films/quiet.srt").unlink()
    extract(None, stages=["vectors"])
    assert find_texts("car") == ["Get in the car."]


def test_an_encoder_is_identified_by_its_weights(tmp_path):
    write_movies(tmp_path / "films")
    index_movies(tmp_path)
    moved_directory = (tmp_path / "encoder").rename(tmp_path / "moved")
    assert not extract(None, encoder=moved_directory, stages=["encode"]).stages["encode"].computed
    write_encoder(moved_directory, seed=1)
    with pytest.raises(RwmnError, match="has other weights"):
        search("automobile")
    assert len(index_movies(tmp_path, encoder=None).stages["encode"].computed) == 3
    assert find_texts("automobile") == ["Get in the car."]


def test_a_text_search_imports_no_torch_and_writes_nothing(indexed_cache):
    snapshot = read_directory(indexed_cache)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    stdout = subprocess.check_output([sys.executable, "-c", TEXT_SEARCH_SCRIPT, indexed_cache], env=environment)
    assert b"Get in the car." in stdout
    assert read_directory(indexed_cache) == snapshot


def test_html_and_csv_escape_user_text_and_overwrite_only_search_output(indexed_cache):
    query = "@doctor <script>\x1b"
    for name in ("hits.html", "hits.csv") * 2:
        search(query, indexed_cache, out=name)
    page = Path("hits.html").read_text()
    assert "<script" not in page
    assert "\x1b" not in page
    assert "=cmd|" in html.unescape(page)
    assert f'href="{(indexed_cache.parent / "films/road.mp4").as_uri()}#t=30.00"' in page
    row = next(csv.DictReader(Path("hits.csv").read_text("utf-8-sig").splitlines()))
    assert (row["query"][:3], row["text"][:5], row["movie"], row["start"]) == ("'@d", "'=cmd", "road", "30.0")

    for suffix in ("html", "csv"):
        user_file = write_file(Path(f"user.{suffix}"), "query,user\n")
        with pytest.raises(RwmnError, match="--force"):
            search(query, indexed_cache, out=user_file)
        assert user_file.read_text() == "query,user\n"
        search(query, indexed_cache, out=user_file, force=True)
        assert user_file.read_bytes() == Path(f"hits.{suffix}").read_bytes()


def test_a_clip_covers_its_hit_and_overwrites_no_file(indexed_cache, cli):
    user_file = write_file(Path("clips/road_0-00-03.0.mp4"), "user data")
    clip_path = Path(find_hits("car", indexed_cache, clips="clips")[0].clip)
    run_ffmpeg("-i @clip -frames:v 1 -pix_fmt rgb24 @out", clip=clip_path, out="first.png")
    assert read_timestamp(np.array(Image.open("first.png"))) == 2.5
    assert probe_video(clip_path).duration == pytest.approx(2, abs=0.11)
    assert find_hits("car", indexed_cache, clips="clips")[0].clip == str(clip_path)

    output = cli("search", "ship doctor", "--cache", indexed_cache, "--clips", "clips", status=1)
    assert "The ship sails" in output
    assert "S01/harbour has no" in output
    assert "no picture at 0:00:29.5" in output
    assert user_file.read_text() == "user data"
    assert set(Path("clips").iterdir()) == {user_file, clip_path}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"query": " ?"}, "no words"),
        ({"query": "a" * 5001}, "limit"),
        ({"query": ()}, "--queries"),
        ({"query": (), "queries": "absent.txt"}, "no such file"),
        ({"movies": "absent"}, "no such movie"),
        ({"source": "plot"}, "no plot"),
        ({"within": "pictures"}, "index .* would add"),
        ({"out": "hits.pdf"}, "html or .csv"),
        ({"top": 0}, "--top"),
        ({"device": "gpu"}, "--device gpu"),
        ({"device": "cuda:99", "within": "words"}, "--device cuda:99"),
    ],
)
def test_invalid_arguments_are_rejected(indexed_cache, flags, message):
    with pytest.raises(RwmnError, match=message):
        search(**{"query": "door", "cache": indexed_cache} | flags)


def test_keyframes_match_a_description_and_display_without_the_video(tmp_path, monkeypatch):
    monkeypatch.setattr(image_search, "CONTEXT_SECONDS", 0)
    colour_sources = "".join(f"color={name}:s=64x48:d=4:r=6[{name}];" for name in ("red", "white", "blue"))
    video_path = write_movies(tmp_path / "films") / "road.mp4"
    run_ffmpeg(f"-filter_complex {colour_sources}[red][white][blue]concat=3 @out", out=video_path)
    index_movies(tmp_path, pictures=write_image_text(tmp_path / "siglip"))
    video_path.unlink()

    # The weights are random, so a mock of the text tower makes two queries match only the last keyframe.
    keyframe_vectors, _ = Cache("features").read_keyframes("road")
    matching_vector = np.linalg.lstsq(keyframe_vectors, [0, 0, 0.15])[0]

    def embed_mock_texts(name, texts, *options):
        zero_vector = np.zeros_like(matching_vector)
        return np.stack([matching_vector if text in ("late", "Bob finds") else zero_vector for text in texts])

    monkeypatch.setattr("pipeline.encoders.image_text.embed_texts", embed_mock_texts)
    (shot,) = find_hits("late", within="pictures")
    assert (shot.source, shot.start, shot.end, shot.text, shot.picture) == ("pictures", 8, 12, "Bob finds the map.", 2)
    assert not find_hits("anything else", within="pictures")
    hits = find_hits("Bob finds", out="hits.html")
    assert {(hit.source, hit.picture) for hit in hits} == {("subtitles", 2), ("pictures", 2)}
    jpeg = base64.b64decode(re.search('base64,(.*?)"', Path("hits.html").read_text())[1])
    assert Image.open(io.BytesIO(jpeg)).getpixel((5, 5)) == pytest.approx((0, 0, 255), abs=10)

    monkeypatch.setattr("pipeline.encoders.image_text.embed_texts", embed_texts)
    write_image_text(tmp_path / "siglip", seed=1)
    with pytest.raises(RwmnError, match="has other weights"):
        search("late")


def test_shards_of_format_1_stay_valid_until_their_encoder_changes(tmp_path):
    write_movies(tmp_path / "films")
    index_movies(tmp_path)
    for path in list(Path("features/encoded").rglob("*.h5")):
        with open_shard(path) as shard:
            story_digest = json.loads(shard.attrs["settings"])["story"]
        format_1_settings = {"story": story_digest, "encoder": str(tmp_path / "encoder")}
        arrays = read_arrays(path)
        writer = ShardWriter(path, tmp_path, compute_digest(format_1_settings), format_1_settings, tmp_path)
        with writer.open_shard() as shard:
            write_strings(shard, "texts", arrays["texts"])
            shard["vectors"] = arrays["vectors"]
    assert not index_movies(tmp_path).stages["encode"].computed
    assert find_texts("automobile") == ["Get in the car."]

    write_encoder(tmp_path / "encoder", seed=1)
    assert len(index_movies(tmp_path).stages["encode"].computed) == 3
