import numpy as np
import pytest
import torch

import toy
from dirl import DirlError
from dirl.data.sampler import BLOCK_LENGTH

COLOURS = np.array([[250, 0, 0], [0, 250, 0], [0, 0, 250]], np.uint8)


def test_camera_share_of_source_rows_come_from_a_per_block_pool_of_their_class():
    toy.save_npz("flat.npz", np.broadcast_to(COLOURS[:, None, None], (3, 16, 16, 3)), np.arange(3))
    camera = "camera={share: 0.25, pool: 30, effects: [{GaussNoise: {p: 1, std_range: [0.02, 0.03]}}]}"
    overrides = f"train.steps={2 * BLOCK_LENGTH}", "train.batch.source=48", "method=source_only"
    batches = list(toy.start_training("data.source=flat.npz", camera, *overrides)[1])
    images = torch.cat([batch.source for batch in batches])
    labels = torch.cat([batch.source_labels for batch in batches])
    assert images.float().mean((1, 2)).argmax(1).equal(labels)
    has_noise = (images != images[:, :1, :1]).flatten(1).any(1)
    assert has_noise.float().mean() == pytest.approx(0.25, abs=0.02)
    assert len(np.unique(images[has_noise].flatten(1).numpy().view(f"V{16 * 16 * 3}"))) == 2 * 30


def test_one_transparent_image_per_class_trains_a_classifier(data):
    images, labels = toy.make_shapes(3)
    alpha = (images.max(3, keepdims=True) > 80) * np.uint8(255)
    toy.save_class_directories("drawings", np.concatenate([images, alpha], 3), labels)
    overrides = "data.source=drawings", "data.shots=0", "train.steps=200", "model.width=8", "camera.effects=preset"
    assert toy.fit(*data, *overrides).outcome.test.accuracy > 0.9


@pytest.mark.parametrize(
    ("override", "message"),
    [("camera.effects=FDA", "Set data.target"), ("augment.background_folder=nowhere", "nowhere does not exist")],
)
def test_missing_references_or_backgrounds_raise(data, override, message):
    with pytest.raises(DirlError, match=message):
        toy.fit("data.source=source.npz", "method=source_only", override)
