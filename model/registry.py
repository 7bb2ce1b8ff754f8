"""The registry of models and tasks. The command line imports it at startup, so it must not import torch."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class ModelEntry:
    """One value of --model."""

    location: str  # `module:Class` of a subclass of model.base.Model
    fixed_settings: dict[str, Any] = field(default_factory=dict)  # the settings that define this variant
    uses_video: bool = True
    recipe_locations: dict[str, str] = field(default_factory=dict)  # for recipes that have a separate class
    open_answer_location: str | None = None  # replaces `location` for open answers; None if choices are required

    def get_location(self, recipe: str, has_open_answers: bool) -> str:
        """Return the `module:Class` that implements `recipe`."""
        if recipe in self.recipe_locations:
            return self.recipe_locations[recipe]
        if has_open_answers and self.open_answer_location:
            return self.open_answer_location
        return self.location


END_TO_END_RWMN = "model.networks.end_to_end.rwmn:EndToEndRWMN"
PAPER_RWMN = "model.networks.paper.rwmn:PaperRWMN"
RWMN = ModelEntry(
    "model.networks.rwmn:RWMN",
    recipe_locations={"end-to-end": END_TO_END_RWMN, "paper": PAPER_RWMN, "paper-adam": PAPER_RWMN},
)
DMN = ModelEntry(
    "model.networks.dmn:DMN",
    recipe_locations={
        "end-to-end": "model.networks.end_to_end.dmn:EndToEndDMN",
        "paper": "model.networks.paper.dmn:PaperDMN",
    },
    open_answer_location="model.networks.open_answer_dmn:OpenAnswerDMN",
)

MODELS = {
    "rwmn": RWMN,
    "rwmn-norw": replace(RWMN, fixed_settings={"write": [], "read": [], "query_memory": False}),
    "rwmn-nor": replace(RWMN, fixed_settings={"read": [], "query_memory": False}),
    "rwmn-noq": replace(RWMN, fixed_settings={"query_memory": False}),
    "rwmn-novid": replace(RWMN, uses_video=False),
    "rwmn-learned": ModelEntry(END_TO_END_RWMN, fixed_settings={"exact_matches": False}),
    "rwmn-exact": ModelEntry(END_TO_END_RWMN, fixed_settings={"learned_memory": False}),
    "matcher": ModelEntry("model.networks.matcher:Matcher"),
    "reader": ModelEntry("model.networks.reader:MatcherAndReader"),
    "memn2n": ModelEntry("model.networks.baselines.memn2n:MemN2N"),
    "sscb": ModelEntry("model.networks.baselines.sscb:SSCB", uses_video=False),
    "dmn+": DMN,
    "dmn3": replace(DMN, fixed_settings={"update": "gru"}),
    "dmn2": replace(DMN, fixed_settings={"update": "gru", "attention_gru": False}),
    "odmn": replace(DMN, fixed_settings={"update": "gru", "attention_gru": False, "fusion": False}),
    "question-only": ModelEntry("model.networks.baselines.rules:NearestAnswer", uses_video=False),
    "longest": ModelEntry("model.networks.baselines.rules:LongestAnswer", uses_video=False),
}

# The story sources that a task allows. Models that read one story take the first that the cache has.
TASKS = {
    "video": ("subtitles",),
    "subtitles": ("subtitles",),
    "dvs": ("dvs",),
    "script": ("script",),
    "plot": ("plot",),
    "open": ("plot", "subtitles", "script", "dvs"),
}
BABI_TASKS = tuple(f"qa{number}" for number in range(1, 21))
ALL_BABI_TASKS = "all"  # every bAbI task
IMAGE_TASK = "images"
TASK_NAMES = (*TASKS, IMAGE_TASK, *BABI_TASKS, ALL_BABI_TASKS)
RECIPES = ("default", "end-to-end", "paper", "paper-adam")
