"""The default DMN for open answers: the paper's network with skip connections and tuned hyperparameters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from model.base import Recipe
from model.data.corpus import Corpus
from model.networks.paper.dmn import Hyperparameters, PaperDMN

RECIPE = Recipe(learning_rate=5e-3, weight_decay=0.3, max_gradient_norm=1.0, ema_decay=0.98)
BABI_RECIPE = replace(RECIPE, batch=128, patience=30, restarts=3, target_accuracy=99.0)
IMAGE_RECIPE = replace(RECIPE, label_smoothing=0.15, batch=100, epochs=30, patience=3)


class OpenAnswerDMN(PaperDMN):
    recipes = {"default": RECIPE}
    hyperparameters = {
        "sentences": Hyperparameters(hidden_size=80, dropout=0.1, recipe=BABI_RECIPE),
        "grids": Hyperparameters(hidden_size=128, dropout=0.5, recipe=IMAGE_RECIPE),
    }

    @classmethod
    def configure(cls, corpus: Corpus, movies: Sequence[str], recipe: str) -> dict[str, Any]:
        return super().configure(corpus, movies, recipe) | {"update": "add", "skip_connections": True}

    @classmethod
    def get_recipe(cls, name: str, settings: dict[str, Any]) -> Recipe:
        if cls.recipes[name] is not RECIPE:  # a subclass's recipe is used unchanged
            return cls.recipes[name]
        return cls.hyperparameters[settings["input_kind"]].recipe
