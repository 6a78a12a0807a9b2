import numpy as np
import pytest
import torch

from dirl.active_learning.cluster_selection import Candidates, GroupSelectionConfig, select_groups
from dirl.data.image_store import ImageStore

CLUSTERS = torch.arange(240) % 6
DEFAULT_CONFIG = GroupSelectionConfig()


def select_blob_groups(logits, group_count, labelled_rows=None, pixels=None, config=DEFAULT_CONFIG):
    """Return the groups that are selected from six well-separated Gaussian blobs, with 40 rows each."""
    features = torch.eye(16)[CLUSTERS] + 0.05 * torch.randn(len(CLUSTERS), 16)
    if pixels is None:
        pixels = np.random.default_rng(0).integers(0, 255, (len(CLUSTERS), 8, 8, 3), np.uint8)
    candidates = Candidates(ImageStore.from_arrays(list(pixels)), features, logits, logits.argmax(dim=1))
    return select_groups(candidates, None if labelled_rows is None else features[labelled_rows], group_count, 9, config)


def test_groups_are_pure_and_cover_every_cluster_in_order_of_uncertainty():
    logits = torch.eye(2)[CLUSTERS % 2] * torch.where(CLUSTERS == 4, 1, 5)[:, None] + 0.1 * torch.randn(240, 2)
    groups = select_blob_groups(logits, 6)
    clusters = [CLUSTERS[group.rows].unique().item() for group in groups]
    assert (clusters[0], sorted(clusters)) == (4, list(range(6)))
    assert [(len(group.rows), group.size) for group in groups] == [(9, 40)] * 6


def test_labelled_clusters_come_last():
    groups = select_blob_groups(
        5 * torch.eye(2)[CLUSTERS % 2] + 0.1 * torch.randn(240, 2), 6, labelled_rows=torch.arange(4)
    )
    assert {int(CLUSTERS[group.rows[0]]) for group in groups[:2]} == {4, 5}


def test_the_best_candidate_for_a_never_predicted_class_is_selected():
    logits = torch.randn(240, 3)
    logits[:, 2], logits[77, 2] = -40, -20
    rows = [row for group in select_blob_groups(logits, 40) for row in group.rows]
    assert 77 in rows
    assert len(rows) == len(set(rows))


def test_different_parts_on_a_fixed_background_are_not_near_duplicates():
    pixels = np.random.default_rng(0).integers(0, 255, (1, 8, 8, 3), np.uint8).repeat(240, axis=0)
    assert len(select_blob_groups(torch.randn(240, 2), 6, pixels=pixels)) == 6


@pytest.mark.parametrize(("class_count", "group_count"), [(2, 20), (30, 8), (3, 500)])
@pytest.mark.parametrize("max_clustered_rows", [2000, 1])
def test_a_group_has_one_prediction_and_no_row_is_in_two(class_count, group_count, max_clustered_rows):
    logits = torch.randn(240, class_count)
    groups = select_blob_groups(logits, group_count, config=GroupSelectionConfig(max_clustered_rows=max_clustered_rows))
    assert len(groups) == min(group_count, 240)
    assert all(len(logits[group.rows].argmax(dim=1).unique()) == 1 for group in groups)
    rows = [row for group in groups for row in group.rows]
    assert len(rows) == len(set(rows))


def test_a_group_omits_the_distant_members_of_its_cluster():
    # Each prediction has 8 rows of one blob and a row of each of two others, and gets one cluster.
    blobs = torch.tensor([0] * 8 + [1, 2] + [3] * 8 + [4, 5])
    predictions, pixels = blobs // 3, np.random.default_rng(0).integers(0, 255, (20, 8, 8, 3), np.uint8)
    features, logits = torch.eye(8)[blobs] + 0.02 * torch.randn(20, 8), torch.eye(2)[predictions]
    candidates = Candidates(ImageStore.from_arrays(list(pixels)), features, logits, predictions)
    groups = select_groups(candidates, None, 2, 9, GroupSelectionConfig(min_clusters_per_class=1))
    assert sorted((blobs[group.rows].tolist(), group.size) for group in groups) == [([0] * 8, 10), ([3] * 8, 10)]
