"""The manual's shell and Python blocks run in order, on small generated inputs.

A command that cannot run in a test is validated instead: its arguments are parsed, or its make target is looked up.
"""

import importlib.util
import re
import runpy
import shlex
import types
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from unittest import mock

import click
import pytest
from distributed.cli import dask_scheduler, dask_worker
from PIL import Image

import cli as command_line
from model.registry import MODELS, ModelEntry
from model.train import train
from model.training.config import Options
from pipeline import datasets
from pipeline.cache.reader import Cache
from pipeline.encoders.backbone import factory, registry
from pipeline.extract import extract
from scripts.generate_cli_reference import PAGE_PATH, render_reference
from tests.inputs import format_srt, write_file, write_video
from tests.model.conftest import write_synthetic_movie
from tests.pretrained import write_encoder, write_image_text, write_language_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "features/README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE_PAGE = ROOT / "docs/architecture.md"
SHELL_LANGUAGES = ("sh", "bash")
MOVIE_KEYS = [f"S01/E0{number}" for number in range(1, 7)]
QUESTION = {"question": "Who has the key?", "answers": ["Ann", "Bob"], "answer": 0}
BENCHMARK_DIRECTORIES = ("mctest", "dream", "msrvtt", "fleurs")
MODEL_WRITERS = {"siglip": write_image_text, "MiniLM": write_encoder, "flan": write_language_model}

parametrize_by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def find_blocks(page, *languages):
    """Return (language, code) for each fenced block of `page` in one of `languages`."""
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_example(page, language, identifier):
    return next(code for _, code in find_blocks(page, language) if identifier in code)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def small_models(tmp_path, monkeypatch, resnet18):
    """Replace each download with a small generated model, and limit training to one epoch."""
    vectors_path = write_file(tmp_path / "vectors.txt", "key 1 2 3 4\nlamp 4 3 1 0\n")
    validate_options = Options.__post_init__

    def limit_training(options):
        validate_options(options)
        vars(options).update(epochs=1, restarts=1)

    def download_snapshot(name, **_options):
        directory = tmp_path / "hub" / name
        if not directory.exists():
            write_model = next(writer for keyword, writer in MODEL_WRITERS.items() if keyword in name)
            write_model(directory)
        return directory

    def create_resnet18_spec(*arguments):
        # fp32 skips the int8 calibration, which costs more than embedding these few frames.
        return replace(registry.BackboneSpec(*arguments), name="resnet18", precision="fp32")

    monkeypatch.setattr(registry, "download_weights", lambda name: resnet18["weights"])
    monkeypatch.setattr(factory, "BackboneSpec", create_resnet18_spec)
    monkeypatch.setattr("gensim.downloader.load", lambda name, return_path: vectors_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr(Options, "__post_init__", limit_training)


@pytest.fixture(scope="module")
def video_content(tmp_path_factory):
    """A distinct video for each movie, as identical files would count as duplicates."""
    directory = tmp_path_factory.mktemp("videos")
    paths = (write_video(directory / f"{index}.mkv", 1, start=index) for index in range(len(MOVIE_KEYS)))
    return [path.read_bytes() for path in paths]


@pytest.fixture
def inputs(tmp_path, small_models, video_content):
    """Write the files and directories that the manual's commands name."""
    write_movies(tmp_path / "movies", video_content)
    write_movieqa(tmp_path / "MovieQA")
    write_babi(tmp_path / "babi/en-10k")
    write_daquar(tmp_path / "daquar")
    write_file(tmp_path / "queries.txt", "the key\na red door\n")
    write_file(tmp_path / "model.py", find_example(ARCHITECTURE_PAGE, "python", "class MeanStory"))
    for name in BENCHMARK_DIRECTORIES:
        (tmp_path / name).mkdir()


def write_movies(directory, video_content):
    for key, content in zip(MOVIE_KEYS, video_content, strict=True):
        cues = [(0, 0.2, "Ann has the key."), (0.5, 0.7, f"This is {key}.")]
        write_file(directory / f"{key}.mkv", content)
        write_file(directory / f"{key}.srt", format_srt(cues))
    questions = [QUESTION | {"movie": key, "split": "val" if key == MOVIE_KEYS[-1] else "train"} for key in MOVIE_KEYS]
    write_file(directory / "qa.json", questions)


def write_movieqa(directory):
    movie_numbers = (0, 1, 2, 3, 29)  # three in train, one in val and one in test
    questions = [question for number in movie_numbers for question in write_synthetic_movie(directory, number)]
    write_file(directory / "data/qa.json", questions)


def write_babi(directory):
    for split in ("train", "test"):
        write_file(directory / f"qa2_x_{split}.txt", "1 Ann has the milk.\n2 Where is the milk?\tann\t1\n" * 40)


def write_daquar(directory):
    for split, image_numbers in (("train", (1, 2)), ("test", (3,))):
        questions = "".join(f"what is in image{number} ?\nbed\n" for number in image_numbers)
        write_file(directory / f"qa.894.raw.{split}.txt", questions)
        for number in image_numbers:
            Image.new("RGB", (8, 8), number).save(directory / f"image{number}.png")


def run_shell_command(command, cli):
    words = shlex.split(command, comments=True)
    program, *arguments = dropwhile(lambda word: "=" in word, words)  # skips environment variables
    match [Path(program).name or program, *arguments]:
        case ["rwmn-cli", name, *flags] if "--scheduler" in flags:
            parse_arguments(command_line.main.commands[name], flags)
        case ["rwmn-cli", *_]:
            cli(*arguments)
        case ["make", target, *assignments]:
            run_make_target(target, dict(assignment.split("=", 1) for assignment in assignments), cli)
        case ["python", "-m", module_name, *flags]:
            validate_module_command(module_name, flags)
        case ["dask", name, *flags]:
            parse_arguments({"scheduler": dask_scheduler, "worker": dask_worker}[name].main, flags)
        case ["conda", "create", *_]:
            assert f"python={(ROOT / '.python-version').read_text().strip()}" in arguments
        case ["hf", "download", repository, file_name, *_]:
            assert repository in [entry.hub_repository for entry in registry.BACKBONES.values()]
            assert file_name == registry.HUB_WEIGHTS_FILE
        case ["conda", "run", *_] | [".", ".venv/bin/activate"]:
            pass  # these name nothing of this project
        case _:
            pytest.fail(f"run_shell_command has no case for: {command}")


def run_make_target(target, variables, cli):
    """Check that the Makefile has `target` and `variables`. `features` then runs without its installation step."""
    makefile = (ROOT / "Makefile").read_text()
    assert re.search(rf"^{target}:", makefile, re.MULTILINE), target
    for name in variables:
        assert re.search(rf"\$\((value )?{name}\)", makefile), name
    if target == "features":
        cli("features", variables["DATA"], *shlex.split(variables.get("ARGS", "")))


def validate_module_command(module_name, arguments):
    """Check that `python -m module_name` exists and accepts `arguments`, without running its command."""
    assert importlib.util.find_spec(module_name), module_name
    if not arguments:
        return
    with mock.patch.object(click.Command, "main", autospec=True) as main:
        runpy.run_module(module_name, run_name="__main__")
    command = main.call_args.args[0]
    parse_arguments(command, [argument for argument in arguments if argument != "--help"])


def parse_arguments(command, arguments):
    """Raise click.UsageError unless the click `command` accepts `arguments`."""
    command.make_context(command.name, list(arguments))


@parametrize_by_page
def test_code_blocks_run(page, inputs, cli):
    for language, code in find_blocks(page, *SHELL_LANGUAGES, "python"):
        if language == "python":
            exec(code, {})
            continue
        for command in re.split(r"\n|&&", code.strip()):
            run_shell_command(command, cli)
    for command in re.findall(r"`(python -m [^`]+)`", page.read_text()):
        run_shell_command(command, cli)


@parametrize_by_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in list_anchors(target), link


@parametrize_by_page
def test_source_paths_exist(page):
    for path in re.findall(r"`((?:pipeline|model|tests)/[\w./]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


def test_cli_reference_is_up_to_date():
    message = "docs/cli.md is out of date. Regenerate it with: python -m scripts.generate_cli_reference"
    assert PAGE_PATH.read_text(encoding="utf-8") == render_reference(), message


def test_example_model_trains_from_the_registry(inputs, tmp_path, monkeypatch):
    write_file(tmp_path / "example/mean.py", Path("model.py").read_text())
    monkeypatch.syspath_prepend(tmp_path / "example")
    monkeypatch.setitem(MODELS, "mean", ModelEntry("mean:MeanStory"))
    assert extract("MovieQA").ok
    assert train(model="mean", task="plot").questions == 5


def test_example_dataset_is_read_from_the_registry(small_models, tmp_path, monkeypatch):
    module = types.ModuleType("plotqa")
    exec(find_example(ARCHITECTURE_PAGE, "python", "def matches_layout"), vars(module))
    monkeypatch.setattr(datasets, "DATASET_MODULES", (module, *datasets.DATASET_MODULES))
    write_file(tmp_path / "data/plots/heat.txt", "Ann has the key.")
    write_file(tmp_path / "data/plotqa.json", [QUESTION | {"movie": "heat"}])
    assert extract("data", vectors="google-news").ok
    cache = Cache("features")
    assert cache.read_story("plot", "heat").lines == ["Ann has the key."]
    assert [question.movie for question in cache.questions] == ["heat"]


def test_example_questions_are_read(inputs, tmp_path):
    questions_path = write_file(tmp_path / "questions.csv", find_example(ROOT / "docs/movies.md", "csv", "question"))
    assert extract("movies", questions=questions_path, stages=["vectors"]).ok
    assert [question.movie for question in Cache("features").questions] == MOVIE_KEYS[:2]


@pytest.mark.parametrize("command", command_line.main.commands)
def test_help_has_an_example(cli, command):
    assert f"Example: rwmn-cli {command}" in cli(command, "--help")
