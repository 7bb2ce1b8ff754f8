from torch.utils.data import DataLoader

from model.dataset import QuestionDataset, collate
from tests.model.conftest import create_text_cache


def test_batch_has_text_timestamps_and_padding(tmp_path):
    stories = {"a": ["One.", "Two."], "b": ["Three.", "Four.", "Five."]}
    create_text_cache(tmp_path / "movies", stories, lambda key: "train")
    batch = next(iter(DataLoader(QuestionDataset("features"), batch_size=4, collate_fn=collate)))

    assert batch["story"].shape == (4, 3, 2)
    assert batch["story_mask"].sum(1).tolist() == [2, 2, 3, 3]
    assert not batch["story"][0, 2].any()
    assert batch["choice_mask"].all()
    assert batch["answer"].tolist() == [0] * 4
    assert batch["lines"][0] == ["One.", "Two."]
    assert batch["end"][0].tolist() == [1, 3, 0]
    assert batch["question_text"][3] == "What is said?"
    assert batch["choice_texts"][3] == ["Four.", "nothing"]
