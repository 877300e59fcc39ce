"""Runs Transformers' example for a vision backbone on a directory, and pools to a grid.

python -m tools.benchmark.baseline.encode MODEL GRID DIRECTORY OUTPUT.npy
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel


def main(model_name: str, grid: int, directory: Path, output: Path) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name)
    model = getattr(model, "vision_model", model).to(device)
    features = []
    for path in sorted(directory.iterdir()):
        inputs = processor(Image.open(path).convert("RGB"), return_tensors="pt")
        with torch.no_grad():
            (states,) = model(**inputs.to(device)).last_hidden_state
        side = math.isqrt(len(states))
        patches = states[-(side**2) :].T.unflatten(1, (side, side))
        cells = torch.nn.functional.adaptive_avg_pool2d(patches, grid)
        features.append(cells.flatten(1).T.cpu().numpy())
    np.save(output, features)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
