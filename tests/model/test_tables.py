import pytest

from model.tables import reproduce
from model.train import train
from model.training.splits import TooFewMoviesError


@pytest.mark.parametrize("progress", [True, False])
def test_progress_prints_each_row_before_the_next_is_trained(synthetic_movieqa, monkeypatch, capsys, progress):
    result = train(synthetic_movieqa / "features", model="longest")
    outputs = []  # what was printed since the previous row started

    def train_row(cache, task, **flags):
        outputs.append(capsys.readouterr())
        if task == "dvs":
            raise TooFewMoviesError("too few movies")
        return result

    monkeypatch.setattr("model.tables.train", train_row)
    rows = reproduce(synthetic_movieqa / "features", tables=[3], progress=progress).rows
    outputs.append(capsys.readouterr())

    assert not any(output.out for output in outputs)
    assert [output.err.count("\n") for output in outputs] == [0] + [int(progress)] * len(rows)
    if progress:
        assert outputs[1].err.startswith(f"Table 3, memn2n, subtitles (paper 38.0): {result.accuracy:.1f} (")
        assert outputs[3].err == "Table 3, memn2n, dvs (paper 33.0): not run: too few movies\n"
