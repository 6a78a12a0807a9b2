"""The neighbour labeller, on synthetic features with the structure of a pretrained backbone's."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from dirl.data.classes import UNKNOWN
from dirl.inference.novelty import is_unknown
from dirl.pseudo_labels.class_names import estimate_name_reliability
from dirl.pseudo_labels.labeller import DomainFeatures, LabelledFeatures
from dirl.pseudo_labels.neighbours import NeighbourLabeller, label_by_neighbours
from dirl.pseudo_labels.ridge import fit_ridge
from dirl.recipe.training import PseudoLabelConfig

CLASS_COUNT, UNKNOWN_CLASS_COUNT, FEATURE_DIM = 10, 4, 128
CLUSTER_COUNT = CLASS_COUNT + UNKNOWN_CLASS_COUNT
CONFIG = PseudoLabelConfig(neighbours=20, balance=0.7)
# A 20:1 tail. At some seeds, a smallest class of two to four images is merged into another.
LONG_TAIL_SIZES = [6, 8, 12, 16, 23, 32, 44, 62, 86, 120]


def sample_directions(count):
    """Return random orthogonal vectors [count, C] with the length of a standard normal vector.

    Independent normal vectors have chance correlations, which would change each test's difficulty with the seed.
    """
    return torch.nn.init.orthogonal_(torch.empty(count, FEATURE_DIM), gain=FEATURE_DIM**0.5)


class SyntheticDomains:
    """A class's real mean combines its source mean, a direction of its own, and a bias towards class 0."""

    def __init__(self):
        directions = sample_directions(3 * CLUSTER_COUNT).chunk(3)
        self.source_means, self.real_directions, self.spare_directions = directions
        self.real_means = 0.5 * self.source_means + 0.6 * self.real_directions + 0.25 * self.source_means[0]
        labels = torch.arange(30 * CLASS_COUNT) % CLASS_COUNT
        self.source = LabelledFeatures(self.source_means[labels] + 0.6 * torch.randn(len(labels), FEATURE_DIM), labels)

    def sample_features(self, cluster_sizes):
        """Return the features of an unlabelled target, and its true labels. Clusters past the classes are unknown."""
        clusters = torch.arange(len(cluster_sizes)).repeat_interleave(torch.tensor(cluster_sizes))
        real_features = self.real_means[clusters] + 0.7 * torch.randn(len(clusters), FEATURE_DIM)
        return combine_domains(self.source, real_features), clusters.where(clusters < CLASS_COUNT, UNKNOWN)


def combine_domains(source, real_features):
    """Return the `DomainFeatures` of `source` and a target without labels."""
    image_count = len(real_features)
    real = LabelledFeatures(real_features, torch.full((image_count,), -1))
    return DomainFeatures(source, real, torch.arange(image_count))


def compute_fraction(mask):
    return float(mask.float().mean())


def compute_accuracy(features, true_labels):
    return compute_fraction(label_by_neighbours(features, CONFIG).probabilities.argmax(dim=1) == true_labels)


def predict_by_ridge(features, class_count):
    return (features.real.features @ fit_ridge(features.source, features.real, class_count)).argmax(dim=1)


@pytest.mark.parametrize(
    "class_sizes",
    [[30] * 10, [0] * 5 + [30] * 5, [0] * 7 + [30] * 3, LONG_TAIL_SIZES, [4] * 10, [2] * 9 + [130]],
    ids=["balanced", "half_absent", "three_present", "long_tail", "few_images", "dominant_class"],
)
def test_accuracy_is_at_least_ridge_with_few_false_unknowns(class_sizes):
    features, true_labels = SyntheticDomains().sample_features(class_sizes)
    probabilities, novelty = label_by_neighbours(features, CONFIG)
    ridge_accuracy = compute_fraction(predict_by_ridge(features, CLASS_COUNT) == true_labels)
    assert compute_fraction(probabilities.argmax(dim=1) == true_labels) >= max(0.9, ridge_accuracy - 0.01)
    assert compute_fraction(is_unknown(novelty)) <= 0.1


def test_unknown_samples_get_no_pseudo_label():
    features, true_labels = SyntheticDomains().sample_features([30] * CLUSTER_COUNT)
    labeller = NeighbourLabeller(CONFIG, CLASS_COUNT, None, len(true_labels))
    labeller.update(SimpleNamespace(extract_domain_features=lambda: features))
    is_known = true_labels != UNKNOWN
    assert compute_fraction(labeller.labels[~is_known] == -1) > 0.9
    assert compute_fraction(labeller.labels[is_known] == true_labels[is_known]) > 0.95


def test_few_real_labels_override_source_for_their_whole_cluster():
    features, clusters = SyntheticDomains().sample_features([30] * CLASS_COUNT)
    true_labels = torch.tensor([0, 2, 1, UNKNOWN, *range(4, CLASS_COUNT)])[clusters]
    is_labelled = (torch.arange(len(clusters)) % 30 < 6) & (clusters < 4)
    features.real.labels[is_labelled] = true_labels[is_labelled]
    probabilities, novelty = label_by_neighbours(features, CONFIG)
    assert compute_fraction(probabilities.argmax(dim=1).masked_fill(is_unknown(novelty), UNKNOWN) == true_labels) > 0.98


def test_labelled_classes_do_not_absorb_unlabelled_classes_with_same_background():
    domains = SyntheticDomains()
    backgrounds = domains.spare_directions[torch.arange(CLUSTER_COUNT) // 2]
    domains.real_means = 0.2 * domains.source_means + 0.4 * domains.real_directions + 0.8 * backgrounds
    features, true_labels = domains.sample_features([30] * CLASS_COUNT)
    is_labelled = torch.arange(len(true_labels)) % 60 < 3
    features.real.labels[is_labelled] = true_labels[is_labelled]
    assert compute_accuracy(features, true_labels) > 0.8


def test_ridge_ignores_pseudo_labels_of_images_labelled_unknown():
    features, true_labels = SyntheticDomains().sample_features([30] * CLUSTER_COUNT)
    features.real.labels[true_labels == UNKNOWN] = UNKNOWN
    first_weights, second_weights = (
        fit_ridge(features.source, features.real, CLASS_COUNT, true_labels.where(true_labels >= 0, pseudo_label))
        for pseudo_label in (0, 1)
    )
    torch.testing.assert_close(first_weights, second_weights)


def test_class_with_zero_prior_is_never_predicted():
    features, _ = SyntheticDomains().sample_features([30] * CLASS_COUNT)
    assert 0 not in label_by_neighbours(features, CONFIG, [0] + [1 / 9] * 9).probabilities.argmax(dim=1)


@pytest.mark.parametrize("class_sizes", [[1], [2], [0, 50]])
@pytest.mark.parametrize("are_duplicates", [False, True])
def test_outputs_are_finite_for_single_or_duplicate_images(class_sizes, are_duplicates):
    features, _ = SyntheticDomains().sample_features(class_sizes)
    if are_duplicates:
        features.real.features[:] = features.real.features[0].clone()
    assert all(output.isfinite().all() for output in label_by_neighbours(features, CONFIG))


def test_name_reliability_measures_agreement_with_source():
    domains = SyntheticDomains()
    names = normalize(domains.source_means + 2 * domains.spare_directions)[:CLASS_COUNT]
    assert estimate_name_reliability(domains.source, names).mean() > 0.9
    assert estimate_name_reliability(domains.source, names.roll(1, 0)).max() < 0.05
    reliability = estimate_name_reliability(domains.source, torch.cat([names[:5], names[5:].roll(1, 0)]))
    assert 0.4 < reliability[:5].mean() < 0.6
    assert reliability[5:].max() < 0.1


def test_correct_names_fix_swapped_classes_and_shuffled_names_change_nothing():
    domains = SyntheticDomains()
    domains.real_means[:2] = domains.spare_directions[:2] + 0.2 * domains.source_means[:2].flip(0)
    names = normalize(domains.real_means + domains.source_means)[:CLASS_COUNT]
    features, true_labels = domains.sample_features([30] * CLASS_COUNT)
    accuracy_without_names = compute_accuracy(features, true_labels)
    assert accuracy_without_names < 0.85
    assert compute_accuracy(features._replace(names=names), true_labels) == 1
    shuffled_accuracy = compute_accuracy(features._replace(names=names.roll(1, 0)), true_labels)
    assert shuffled_accuracy == pytest.approx(accuracy_without_names, abs=0.01)


@pytest.mark.parametrize("present_class_count", [CLASS_COUNT, CLASS_COUNT // 2])
def test_similar_classes_that_cluster_by_family_and_colour_are_not_merged(present_class_count):
    families, details, colours = sample_directions(2 + CLASS_COUNT + 12).split([2, CLASS_COUNT, 12])

    def sample_parts(image_count, class_count):
        labels = torch.arange(image_count) % class_count
        nuisance = 0.3 * torch.randn(image_count, len(colours)) @ colours + 0.3 * torch.randn(image_count, FEATURE_DIM)
        return LabelledFeatures(1.5 * families[labels % 2] + 0.2 * details[labels] + nuisance, labels)

    source, real = sample_parts(800, CLASS_COUNT), sample_parts(300, present_class_count)
    assert compute_accuracy(combine_domains(source, real.features), real.labels) > 0.9


def test_class_underpredicted_by_domain_gap_is_not_merged_into_similar_class():
    (family, other_family, detail), colours = sample_directions(15).split([3, 12])
    class_means = torch.stack([family + 0.2 * detail, family - 0.2 * detail, other_family])

    def sample_parts(image_count):
        labels = torch.arange(image_count) % 3
        nuisance = 0.05 * torch.randn(image_count, len(colours)) @ colours + 0.5 * torch.randn(image_count, FEATURE_DIM)
        return LabelledFeatures(class_means[labels] + nuisance, labels)

    source, real = sample_parts(180), sample_parts(60)
    # The domain gap is a shift along `detail` that moves 70% of class 1 across the ridge's boundary with class 0.
    # A fixed shift would leave some seeds under `MIN_PREDICTED_FRACTION`, where the merge is not penalised.
    weights = fit_ridge(source, combine_domains(source, real.features).real, 3)
    boundary_normal = weights[:, 1] - weights[:, 0]
    shift = -(real.features[real.labels == 1] @ boundary_normal).quantile(0.7) / (detail @ boundary_normal)
    features = combine_domains(source, real.features + shift * detail)
    assert (predict_by_ridge(features, 3) == 1).sum() == 6
    assert compute_accuracy(features, real.labels) > 0.9


def test_middle_of_three_sizes_is_not_unknown():
    shape, size_direction, domain_shift = sample_directions(3)
    labels = torch.arange(150) % 3
    means = shape + 0.3 * (labels[:, None] - 1) * size_direction
    source_features, real_features = means + 0.1 * torch.randn(2, 150, FEATURE_DIM)
    features = combine_domains(LabelledFeatures(source_features, labels), real_features + 0.5 * domain_shift)
    assert compute_fraction(is_unknown(label_by_neighbours(features, CONFIG).novelty)) < 0.05


def test_unknown_labels_do_not_overrule_the_similar_class_beside_them():
    domains = SyntheticDomains()
    domains.real_means[CLASS_COUNT] = domains.real_means[1] + 0.7 * domains.spare_directions[0]
    features, true_labels = domains.sample_features([12] * CLASS_COUNT + [30])
    features.real.labels[true_labels == UNKNOWN] = UNKNOWN
    is_rejected = is_unknown(label_by_neighbours(features, CONFIG).novelty)
    assert is_rejected[true_labels == UNKNOWN].all()
    assert compute_fraction(is_rejected[true_labels == 1]) < 0.3
