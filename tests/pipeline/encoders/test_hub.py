"""Downloads, conversions, and the forms in which pretrained models are saved."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from pipeline.cache.reader import Cache
from pipeline.encoders import hub
from pipeline.encoders.image_text import ImageTextEncoder, embed_texts, load_model, read_normalization
from pipeline.encoders.sentence import UNRELATED_TEXTS, encode_texts, load_encoder, load_query_encoder
from pipeline.errors import RwmnError
from pipeline.execution import cluster
from pipeline.extract import extract
from tests.inputs import format_srt, write_file
from tests.pretrained import write_encoder, write_image_text

WEIGHTS_SHARD = "model.safetensors-00001-of-00001.safetensors"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A directory from which a mock of the hub downloads."""
    remote = tmp_path / "remote"
    snapshot = tmp_path / "snapshot"

    def download(name, allow_patterns, local_files_only):
        remote_paths = [] if local_files_only else remote.iterdir()
        for path in remote_paths:
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                snapshot.mkdir(exist_ok=True)
                shutil.copy(path, snapshot)
        if not snapshot.exists():
            raise FileNotFoundError(name)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return remote


@pytest.mark.parametrize("name", ["pytorch_model.bin", WEIGHTS_SHARD])
def test_weights_with_alternative_file_names_are_loaded(repository, name):
    original = write_image_text(Path("original"))
    original.copy(repository)
    weights = safetensors.torch.load_file(original / "model.safetensors")
    if name == WEIGHTS_SHARD:
        (repository / "model.safetensors").rename(repository / name)
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
        write_file(repository / "model.safetensors.index.json", index)
    else:
        (repository / "model.safetensors").unlink()
        torch.save(weights, repository / name)
    np.testing.assert_allclose(embed_texts("owner/name", ["ann"]), embed_texts("original", ["ann"]), atol=1e-6)


def test_alternative_weights_are_not_downloaded_beside_the_standard_file(repository):
    for name in ("model.safetensors", WEIGHTS_SHARD, "pytorch_model.bin"):
        write_file(repository / name, name)
    assert [path.name for path in hub.fetch_model("--reader", "owner/name").iterdir()] == ["model.safetensors"]


def test_a_repository_without_weights_raises(repository):
    write_file(repository / "config.json", {})
    with pytest.raises(RwmnError, match="no complete weights"):
        hub.fetch_model("--reader", "owner/name")


def test_a_failed_download_shows_its_cause(monkeypatch):
    def download(name, **options):
        raise OSError("cannot find the files") from ConnectionError("certificate has expired")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(RwmnError, match="cannot find the files.*certificate has expired"):
        hub.fetch_model("--reader", "owner/name")


@pytest.mark.parametrize("change", ["truncate", "overwrite", "delete", "upgrade"])
def test_a_conversion_is_repeated_only_if_it_is_damaged_or_outdated(tmp_path, monkeypatch, change):
    conversions = []

    def convert(directory):
        conversions.append(write_file(directory / "model.bin", "weights"))

    path = hub.get_converted_model("test", tmp_path.name, convert) / "model.bin"
    hub.get_converted_model("test", tmp_path.name, convert)
    assert len(conversions) == 1
    if change == "upgrade":
        monkeypatch.setattr("importlib.metadata.version", lambda library: "99")
    elif change == "delete":
        path.unlink()
    else:
        path.write_text("wei" if change == "truncate" else "WEIGHTS")
    assert (hub.get_converted_model("test", tmp_path.name, convert) / "model.bin").read_text() == "weights"
    assert len(conversions) == 2


def test_normalization_is_read_from_a_transformers_5_processor(tmp_path):
    from transformers import AutoTokenizer, SiglipImageProcessor, SiglipProcessor

    directory = write_image_text(tmp_path / "siglip")
    (directory / "preprocessor_config.json").unlink()
    with pytest.raises(RwmnError, match="processor_config.json"):
        load_model(directory)
    image_processor = SiglipImageProcessor(image_mean=[0.2, 0.4, 0.6], image_std=[1.0, 1.0, 1.0])
    SiglipProcessor(image_processor, AutoTokenizer.from_pretrained(directory)).save_pretrained(directory)
    assert read_normalization(directory)[0].tolist() == pytest.approx([51, 102, 153])


@pytest.mark.parametrize("document_name", ["document", "passage"])
def test_prompts_are_applied_and_make_shards_stale(tmp_path, document_name):
    write_file(Path("movies/alpha.srt"), format_srt([(1, 2, "Ann hides the key")]))
    question = {"movie": "alpha", "question": "red door", "answers": ["ann", "bob"], "answer": 0}
    write_file(Path("movies/qa.json"), [question])
    name = str(tmp_path / "encoder")
    load_encoder(str(write_encoder(tmp_path / "transformers_model", is_bag_of_words=False))).save(name)
    extract("movies", encoder=name, vectors=write_file(Path("vectors.txt"), "key 1 2\n"))
    assert Cache("features").settings.encoder_digest == hub.compute_weights_digest(Path(name))
    expected = encode_texts(name, ["dawn Ann hides the key", "ship red door"])

    path = Path(name, "config_sentence_transformers.json")
    write_file(path, json.loads(path.read_text()) | {"prompts": {"query": "ship ", document_name: "dawn "}})
    assert extract("movies").stages["encode"].computed
    assert not extract("movies").stages["encode"].computed
    cache = Cache("features")
    line_embedding = cache.read_sentence_embeddings("subtitles", "alpha")["Ann hides the key"]
    question_embedding = cache.read_sentence_embeddings("questions", "alpha")["red door"]
    np.testing.assert_allclose([line_embedding, question_embedding], expected, atol=1e-3)

    query_encoder = load_query_encoder(name, cache.settings.encoder_digest)
    np.testing.assert_allclose(query_encoder.encode_text("red door"), expected[1], atol=1e-3)
    queries = encode_texts(name, [f"ship {text}" for text in UNRELATED_TEXTS]).astype(float)
    documents = encode_texts(name, [f"dawn {text}" for text in UNRELATED_TEXTS]).astype(float)
    expected_baseline = np.mean([queries[index] @ documents[index - 1] for index in range(len(queries))])
    assert query_encoder.baseline_similarity == pytest.approx(expected_baseline, abs=1e-3)


def test_a_worker_embeds_on_all_of_its_threads(tmp_path, monkeypatch):
    state = SimpleNamespace(nthreads=2, tasks={"task": SimpleNamespace(state="executing")})
    monkeypatch.setattr(cluster, "get_worker", lambda: SimpleNamespace(state=state, log_event=lambda *event: None))
    thread_counts = []
    encoder = str(write_encoder(tmp_path / "encoder"))
    model = load_model(write_image_text(tmp_path / "siglip"))
    for module in (model.vision_model.embeddings, load_encoder(encoder, "cpu", None)[0].auto_model.embeddings):
        module.register_forward_hook(lambda *arguments: thread_counts.append(torch.get_num_threads()))

    def embed_inputs():
        ImageTextEncoder(tmp_path / "siglip", model).embed_images([np.zeros((64, 64, 3), np.uint8)])
        encode_texts(encoder, ["ann"])

    previous_count = torch.get_num_threads()
    assert cluster._run_worker_task(embed_inputs, "topic", 0, "task") is None
    assert thread_counts == [2, 2]
    assert torch.get_num_threads() == previous_count
