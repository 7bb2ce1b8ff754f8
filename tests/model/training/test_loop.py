"""The training loop is reproducible, resumable, and free of GPU synchronization within a step."""

from pathlib import Path

import pytest

from model.registry import MODELS
from model.train import train
from model.training import loop
from model.training.record import read_record
from tests.model.conftest import assert_no_device_sync

# The reader needs a language model, and is tested separately.
TRAINABLE_MODELS = [name for name, entry in MODELS.items() if name != "reader" and "rules" not in entry.location]


def read_weights_digest(run_directory):
    return read_record(Path(run_directory)).weights_digest


def test_the_weights_depend_on_the_seed_and_not_on_the_memory_budget(text_cache, device):
    for name, flags in {"default": {}, "uncached": {"memory": 0}, "reseeded": {"seed": 1}}.items():
        train(text_cache, out=name, epochs=2, device=device, **flags)
    assert read_weights_digest("uncached") == read_weights_digest("default")
    assert read_weights_digest("reseeded") != read_weights_digest("default")


@pytest.mark.parametrize("model", ["rwmn", "matcher"])
def test_interrupted_training_resumes_to_the_same_weights(text_cache, monkeypatch, model):
    train_epoch = loop._train_epoch
    call_count = 0

    def interrupt_third_epoch(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    train(text_cache, model=model, out="uninterrupted", epochs=3)
    monkeypatch.setattr(loop, "_train_epoch", interrupt_third_epoch)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(text_cache, model=model, out="resumed", epochs=3)
    train(text_cache, model=model, out="resumed", epochs=3)
    assert call_count == 3 + 1 + 3  # the model, the interrupted epoch, and the question-only control
    assert read_weights_digest("resumed") == read_weights_digest("uninterrupted")


def test_a_run_with_its_initial_weights_is_reported_as_untrained(text_cache):
    assert "untrained" in str(train(text_cache, model="sscb", epochs=0))
    assert "untrained" not in str(train(text_cache, model="sscb", epochs=2))
    assert "nothing to train" in str(train(text_cache, model="longest", epochs=0))


@pytest.mark.parametrize(("model", "flags"), [*((name, {}) for name in TRAINABLE_MODELS), ("dmn+", {"top_facts": 3})])
def test_a_training_step_does_not_synchronize_the_device(text_cache, model, flags):
    assert_no_device_sync(text_cache, model=model, **flags)
