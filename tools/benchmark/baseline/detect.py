"""Runs Transformers' object detection example on a directory, at the image size of `vgmt extract`.

python -m tools.benchmark.baseline.detect DIRECTORY    # prints each image's top class
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

_MODEL_NAME = "facebook/detr-resnet-50"
_STRIDE = 32


def main(directory: Path) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    processor = AutoImageProcessor.from_pretrained(_MODEL_NAME)
    model = AutoModelForObjectDetection.from_pretrained(_MODEL_NAME).to(device)
    for path in sorted(directory.iterdir()):
        image = Image.open(path).convert("RGB")
        width, height = (round(side / _STRIDE) * _STRIDE for side in image.size)
        inputs = processor(image, size={"height": height, "width": width}, return_tensors="pt")
        with torch.no_grad():
            outputs = model(**inputs.to(device))
        (detections,) = processor.post_process_object_detection(outputs, threshold=0)
        print(detections["labels"][detections["scores"].argmax()].item())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
