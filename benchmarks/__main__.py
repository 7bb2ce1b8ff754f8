"""Runs the benchmarks and prints a Markdown table: python -m benchmarks --help"""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import indexing, planning, reader, runs, search, speech, training
from benchmarks.extraction import frames, gpu, int8, text
from benchmarks.tools import Inputs, Row


class Benchmark(NamedTuple):
    measure: Callable[[Inputs], Iterable[Row]]
    required_option: str | None = None  # the option that gives its input directory


# By command-line name.
BENCHMARKS = {
    "frames": Benchmark(frames.measure_speed, "films"),
    "long-film": Benchmark(frames.measure_long_movie, "films"),
    "short-clips": Benchmark(frames.measure_short_clips, "clips"),
    "int8": Benchmark(int8.measure_cosines, "films"),
    "exactness": Benchmark(frames.measure_accuracy, "films"),
    "extraction-memory": Benchmark(frames.measure_memory, "films"),
    "decoding": Benchmark(frames.measure_decoding, "films"),
    "speech": Benchmark(speech.measure_held_out_set, "films"),
    "speech-tuning": Benchmark(speech.measure_tuning_set, "films"),
    "speech-recordings": Benchmark(speech.measure_recordings, "recordings"),
    "pictures": Benchmark(indexing.measure_index_speed, "films"),
    "text": Benchmark(text.measure_stages),
    "word2vec": Benchmark(text.measure_word2vec, "movieqa"),
    "gpu": Benchmark(gpu.run_gpu_benchmarks),
    "search": Benchmark(search.measure_latency),
    "search-5m": Benchmark(search.measure_latency_at_scale),
    "search-words": Benchmark(search.measure_text_recall, "movieqa"),
    "search-pictures": Benchmark(search.measure_image_recall, "clips"),
    "ask": Benchmark(reader.measure_ask_latency),
    "ask-accuracy": Benchmark(reader.measure_ask_accuracy, "movieqa"),
    "reader": Benchmark(reader.evaluate_on_movieqa, "movieqa"),
    "reader-stories": Benchmark(reader.evaluate_on_stories, "stories"),
    "rwmn": Benchmark(training.measure_rwmn_step),
    "dmn": Benchmark(training.measure_dmn_step),
    "evidence": Benchmark(training.measure_attention_alignment, "movieqa"),
    "training-memory": Benchmark(training.measure_peak_memory),
    "five-folds": Benchmark(runs.measure_cross_validation, "movieqa"),
    "compare": Benchmark(runs.measure_comparison),
    "copies": Benchmark(runs.measure_deduplication),
    "scale": Benchmark(planning.measure_dry_run_scaling),
    "idle": Benchmark(planning.measure_idle_commands, "movieqa"),
}
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path, resolve_path=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--films", type=DIRECTORY, help="A directory with a few minutes of video.")
@click.option("--clips", type=DIRECTORY, help="A directory of short clips, such as MSR-VTT's.")
@click.option("--movieqa", type=DIRECTORY, help="A data set in MovieQA's layout, without video.")
@click.option("--stories", type=DIRECTORY, help="A directory of text stories with questions, such as MCTest or DREAM.")
@click.option("--recordings", type=DIRECTORY, help="A directory of audio files, each with a .txt transcript.")
@click.option("--speech-model", help="The Whisper model of the speech benchmarks. The default is that of `index`.")
def main(names: tuple[str, ...], speech_model: str | None, **directories: Path | None) -> None:
    """Run the benchmarks NAMES, by default all, and print a Markdown table. The machine should be otherwise idle."""
    click.echo("| Work | rwmn | Baseline | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = Inputs(Path(temporary_directory), speech_model=speech_model, **directories)
        for name in names or BENCHMARKS:
            measure, required_option = BENCHMARKS[name]
            if required_option and not directories[required_option]:
                _print_row((name, f"needs --{required_option}", "", ""))
                continue
            for row in measure(inputs):
                _print_row(row)


def _print_row(row: Row) -> None:
    click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
