"""A small task that a network from scratch solves only by adapting."""

from statistics import median

import toy


def test_dirl_beats_source_only_by_a_wide_margin_with_no_real_label():
    """So small a network loses a class at about one seed in four, with either optimiser."""
    sets = {
        "source": toy.make_shapes(150),
        "target": toy.make_striped_shapes(300, 1),
        "test": toy.make_striped_shapes(300, 2),
    }
    data = [f"data.{name}={toy.save_npz(f'{name}.npz', *arrays)}" for name, arrays in sets.items()]
    settings = *data, "train={steps: 200, lr: 0.02, batch: {source: 18, unlabelled: 18}}"
    adapted, plain = (
        median(toy.fit(*settings, f"method={method}", f"train.seed={seed}").outcome.test.accuracy for seed in range(3))
        for method in ("dirl", "source_only")
    )
    assert adapted > max(0.95, plain + 0.15)
