"""named_objects.yaml, with the real SigLIP."""

import numpy as np

import dirl
import toy
from dirl.pseudo_labels.class_names import estimate_name_reliability

COLOURS = {"PN-1": (220, 30, 30), "PN-2": (30, 180, 30), "PN-3": (30, 30, 220)}
DESCRIPTIONS = {"PN-1": "a red circle", "PN-2": "a green circle", "PN-3": "a blue circle"}


def make_discs(count, backdrop):
    names, (y, x) = [*COLOURS] * count, np.mgrid[-32:32, -32:32]
    masks = [np.hypot(x - row % 7, y)[..., None] < 16 + row % 11 for row in range(len(names))]
    return np.stack([np.where(mask, COLOURS[name], backdrop) for mask, name in zip(masks, names, strict=True)]).astype(
        np.uint8
    ), names


def test_descriptions_are_reliable_where_part_numbers_are_not_and_the_run_opens_offline(monkeypatch):
    toy.require_download("google/siglip-base-patch16-224")
    reliabilities = []
    monkeypatch.setattr(
        "dirl.pseudo_labels.neighbours.estimate_name_reliability",
        lambda *a: reliabilities.append(estimate_name_reliability(*a)) or reliabilities[-1],
    )
    monkeypatch.setattr("dirl.autoconfig.frozen_views.MIN_TOTAL_VIEWS", 0)
    photos, truth = make_discs(4, backdrop=200)
    data = {"source": make_discs(4, backdrop=255), "target": photos, "image_size": 64}
    quick = {"train": {"steps": 30, "device": "cpu"}, "log": {"snapshots": 0, "report": False}}
    for descriptions in ({}, DESCRIPTIONS):
        result = dirl.fit(
            dirl.load_recipe("recipes/named_objects.yaml", {"data": data | {"descriptions": descriptions}} | quick)
        )
    assert reliabilities[0].max() < 0.5 < reliabilities[-1].min()
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    assert [prediction.label for prediction in dirl.load_run(result.folder).predict(photos)] == truth
