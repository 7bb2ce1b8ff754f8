"""Any image model of timm as a backbone, with the preprocessing and width that timm specifies for it."""

from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.encoders.backbone.base import Backbone, Forward
from pipeline.errors import RwmnError
from pipeline.media.geometry import Preprocessing


class TimmBackbone(Backbone):
    def __init__(self, name: str, weights_path: Path) -> None:
        super().__init__(name, weights_path)
        config = _get_pretrained_config(name)  # raises if timm is not installed
        import timm

        self._model: Any = timm.create_model(_get_model_name(name), num_classes=0).eval()
        classifier_names = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
        # num_classes=0 may remove more of the head than its classifier: a batch norm in LeViT, and an MLP in CAFormer.
        head_prefixes = tuple(f"{classifier_name.partition('.')[0]}." for classifier_name in classifier_names)
        shapes = {key: tuple(value.shape) for key, value in self._model.state_dict().items()}
        self._model.load_state_dict(self.load_state_dict(shapes, head_prefixes), strict=False)

        channel_count, input_height, input_width = config.input_size
        if channel_count != 3 or input_height != input_width:
            raise RwmnError(
                f"--backbone {name}: its input shape is {config.input_size}. Use a model with square RGB input."
            )
        self.preprocessing = Preprocessing(
            short_side=max(input_height, int(input_height / config.crop_pct)),
            crop=input_height,
            interpolation=config.interpolation,
            squash=config.crop_mode == "squash",
        )
        self.pixel_mean = config.mean
        self.pixel_std = config.std
        self.width = getattr(self._model, "head_hidden_size", None) or cast(int, self._model.num_features)

    def build(
        self,
        device: torch.device,
        early_dtype: torch.dtype,
        late_dtype: torch.dtype,
        batch_size: int | None,
        image_size: int,
    ) -> Forward:
        model = deepcopy(self._model).to(device)
        normalize_pixels = self.create_normalizer(device, torch.float32)

        def forward(pixels: Tensor) -> Tensor:
            with torch.autocast(device.type, late_dtype, enabled=late_dtype != torch.float32):
                return model(normalize_pixels(pixels))[..., None, None]  # (b, width, 1, 1)

        return forward


def get_hub_repository(name: str) -> str:
    """Return the repository on the Hugging Face hub that has the weights of the backbone `name`."""
    repository = _get_pretrained_config(name).hf_hub_id
    if not repository:
        raise RwmnError(f"--backbone {name}: timm lists no weights for it. Give them with --weights FILE.")
    return repository


def _get_model_name(name: str) -> str:
    """Return the NAME in `timm:NAME`."""
    return name.partition(":")[2]


def _get_pretrained_config(name: str) -> Any:
    try:
        import timm

        return timm.models.get_pretrained_cfg(_get_model_name(name), allow_unregistered=False)
    except ImportError as error:
        raise RwmnError(f'--backbone {name} needs timm. In the checkout, run: pip install ".[timm]"') from error
    except RuntimeError as error:
        raise RwmnError(f"--backbone {name}: timm has no such model. `timm.list_pretrained()` lists them.") from error
