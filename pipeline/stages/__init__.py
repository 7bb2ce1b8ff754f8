"""The registry of stages. The command line reads it, so it names each stage's module, and imports it on demand."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.stages.base import Stage

# Each module defines `STAGE`, and is listed after its dependencies.
STAGES = {
    "speech": "pipeline.stages.speech",
    "vectors": "pipeline.stages.vectors",
    "text": "pipeline.stages.text",
    "frames": "pipeline.stages.frames",
    "fuse": "pipeline.stages.fuse",
    "pictures": "pipeline.stages.pictures",
    "choices": "pipeline.stages.choices",
    "images": "pipeline.stages.images",
    "encode": "pipeline.stages.encode",
    "search": "pipeline.stages.search",
}
# The defaults of `index` for the options that name a pretrained model.
INDEX_MODELS = {
    "speech": "openai/whisper-small",
    "pictures": "google/siglip-base-patch16-224",
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
}


def load_stages() -> list[Stage]:
    """Return the stages in execution order: those that generate stories, and then the others as registered."""
    stages = [pkgutil.resolve_name(f"{module}:STAGE") for module in STAGES.values()]
    return sorted(stages, key=lambda stage: not stage.story_source)
