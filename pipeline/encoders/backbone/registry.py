"""The registry of backbones and of their weights. The command line imports it, so it must not import torch."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.errors import RwmnError

if TYPE_CHECKING:
    from pipeline.encoders.backbone.base import Backbone


class BackboneEntry(NamedTuple):
    class_path: str  # MODULE:CLASS of a subclass of `Backbone`
    hub_repository: str  # on the Hugging Face hub


RESNET_CLASS_PATH = "pipeline.encoders.backbone.resnet.network:ResNet"
BACKBONES = {
    "resnet152": BackboneEntry(RESNET_CLASS_PATH, "timm/resnet152.tv_in1k"),
    "resnet101": BackboneEntry(RESNET_CLASS_PATH, "timm/resnet101.tv_in1k"),
    "resnet50": BackboneEntry(RESNET_CLASS_PATH, "timm/resnet50.a1_in1k"),
    "resnet34": BackboneEntry(RESNET_CLASS_PATH, "timm/resnet34.tv_in1k"),
    "resnet18": BackboneEntry(RESNET_CLASS_PATH, "timm/resnet18.a1_in1k"),
    "vgg19": BackboneEntry("pipeline.encoders.backbone.vgg:VGG19", "timm/vgg19.tv_in1k"),
}
TIMM_PREFIX = "timm:"
TIMM_CLASS_PATH = "pipeline.encoders.backbone.timm_models:TimmBackbone"
HUB_WEIGHTS_FILE = "model.safetensors"

FLOAT_PRECISIONS = ("fp32", "bf16", "fp16")
PRECISIONS = ("auto", "float", *FLOAT_PRECISIONS, "int8")  # `float` is `auto` without int8


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone, and the options with which to run it."""

    name: str
    weights_path: Path
    device: str = "auto"
    precision: str = "auto"
    # If set, the inputs have this size, and the output is the last feature map instead of its spatial mean.
    grid_image_size: int | None = None


def load_backbone(spec: BackboneSpec) -> Backbone:
    """Return the backbone of `spec`, with its weights loaded and validated."""
    is_timm = spec.name.startswith(TIMM_PREFIX)
    if is_timm and spec.grid_image_size:
        raise RwmnError(f"--backbone {spec.name} supports only movies. For still images, use vgg19 or a ResNet.")
    backbone_class = pkgutil.resolve_name(TIMM_CLASS_PATH if is_timm else BACKBONES[spec.name].class_path)
    if spec.precision == "int8" and not backbone_class.supports_int8:
        raise RwmnError(f"--precision int8 is for the ResNets, not for {spec.name}. Use --precision auto.")
    return backbone_class(spec.name, spec.weights_path)


def locate_weights(name: str, weights_path: str | None) -> Path:
    """Return `weights_path`, the value of --weights, or else the downloaded weights of the backbone `name`."""
    if weights_path and not Path(weights_path).is_file():
        raise RwmnError(
            f"{weights_path}: the cache's weights are no longer there. Give their new path with --weights FILE."
        )
    return Path(weights_path or download_weights(name))


def download_weights(name: str) -> Path:
    """Return the path of the ImageNet weights of the backbone `name`, downloading them unless they are cached."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if name.startswith(TIMM_PREFIX):
        from pipeline.encoders.backbone.timm_models import get_hub_repository

        repository = get_hub_repository(name)
    else:
        repository = BACKBONES[name].hub_repository
    try:
        cached_path = try_to_load_from_cache(repository, HUB_WEIGHTS_FILE)
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(repository, HUB_WEIGHTS_FILE))
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base class
        raise RwmnError(
            f"Cannot download the weights of {name} ({type(error).__name__}). Download "
            f"https://huggingface.co/{repository}/resolve/main/{HUB_WEIGHTS_FILE} on another machine, "
            "and give it with --weights FILE."
        ) from error
