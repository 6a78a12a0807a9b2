"""The script that a user would write in place of dirl: timm in fp32, and scikit-learn.

`tools.speed.benchmark` times it from launch to exit.
"""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import typer
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH_SIZE = 8  # the fastest of 1, 8 and 32 on two cores
RIDGE_PENALTIES = (0.01, 0.1, 1, 10)  # chosen by leave-one-out error on the source
CLASSIFIER_FILE = "baseline_classifier.npz"

app = typer.Typer(add_completion=False)


@torch.inference_mode()
def extract_features(backbone: str, image_size: int, device: str, *directories: Path) -> list[tuple[ImageFolder, Any]]:
    """Return the data set and the L2-normalised backbone features [N, C] of each of `directories`."""
    model = timm.create_model(backbone, pretrained=True, num_classes=0, img_size=image_size).eval().to(device)
    config = timm.data.resolve_model_data_config(model)
    resize, normalise = transforms.Resize((image_size, image_size)), transforms.Normalize(config["mean"], config["std"])
    results = []
    for directory in directories:
        dataset = ImageFolder(directory, transforms.Compose([resize, transforms.ToTensor(), normalise]))
        batches = [model(images.to(device)).cpu() for images, _ in DataLoader(dataset, BATCH_SIZE)]
        results.append((dataset, torch.nn.functional.normalize(torch.cat(batches)).numpy()))
    return results


@app.command("download")
def download_weights(backbone: str) -> None:
    """Download the pretrained weights, so that no timing includes the download."""
    timm.create_model(backbone, pretrained=True)


@app.command()
def train(backbone: str, image_size: int, device: str, source: Path, target: Path) -> None:
    """Pass each image through the backbone once, fit ridge regression to the source, and score the target."""
    from sklearn.linear_model import RidgeClassifierCV

    (renders, source_features), (photos, target_features) = extract_features(
        backbone, image_size, device, source, target
    )
    classifier = RidgeClassifierCV(RIDGE_PENALTIES).fit(source_features, np.array(renders.classes)[renders.targets])
    np.savez(CLASSIFIER_FILE, weights=classifier.coef_, bias=classifier.intercept_, classes=classifier.classes_)
    print(json.dumps({"accuracy": classifier.score(target_features, np.array(photos.classes)[photos.targets])}))


@app.command()
def predict(backbone: str, image_size: int, device: str, directory: Path) -> None:
    """Write a label for each photo to baseline.csv."""
    ((photos, features),) = extract_features(backbone, image_size, device, directory)
    classifier = np.load(CLASSIFIER_FILE)
    labels = classifier["classes"][(features @ classifier["weights"].T + classifier["bias"]).argmax(axis=1)]
    with open("baseline.csv", "w", newline="") as stream:
        csv.writer(stream).writerows((path, label) for (path, _), label in zip(photos.samples, labels, strict=True))


if __name__ == "__main__":
    app()
