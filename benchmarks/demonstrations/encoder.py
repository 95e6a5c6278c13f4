"""A frozen pretrained image encoder, as a baseline for the library's downscaled frames."""

import importlib
from functools import cache
from typing import Any

import numpy as np
import torch

ENCODER = "facebook/dinov2-small"
SIDE = 112
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@cache
def _model() -> Any:
    return importlib.import_module("transformers").Dinov2Model.from_pretrained(ENCODER).eval()


@torch.inference_mode()
def patch_tokens(pictures: np.ndarray) -> np.ndarray:
    pixels = torch.tensor(pictures).permute(0, 3, 1, 2) / 255
    pixels = torch.nn.functional.interpolate(pixels, (SIDE, SIDE), mode="area")
    return _model()(pixel_values=(pixels - MEAN) / STD).last_hidden_state[:, 1:].flatten(1).numpy()
