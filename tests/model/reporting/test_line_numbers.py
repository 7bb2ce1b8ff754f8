import json
from pathlib import Path

from model.answer import ask
from model.report import report
from model.train import train
from pipeline.extract import extract
from tests.inputs import write_file

STORY = "It rains. It is cold. Nobody comes.\n\nAnn hides the key. Bob sleeps.\n"


def test_ask_and_report_number_the_lines_of_the_file():
    question = {"question": "Who hides the key?", "answers": ["Ann", "Eve"], "answer": 0}
    questions = []
    for index in range(4):
        story = STORY.replace("It ", f"Town{index} ").replace("Bob", f"Bob{index}").replace("Nobody", f"Cat{index}")
        write_file(Path(f"stories/{index}.txt"), story)
        questions.append(question | {"movie": str(index), "split": "train" if index else "val"})
    write_file(Path("stories/qa.json"), json.dumps(questions))
    assert extract("stories", "features", vectors=write_file(Path("vectors.txt"), "key 1 2\nann 2 1\n")).ok
    run = train(epochs=0).run

    reply = ask(run, "0", question["question"], question["answers"])
    assert "line 3  Ann hides the key." in str(reply)
    assert "<small>line 3</small></div>" in report([run], "report.html").read_text()
