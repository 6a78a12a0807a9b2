"""Zero-shot scores from the class names, for a backbone that shares its feature space with a text encoder.

A name may be a part number, or misleading. The labelled source shows which names identify their own class.
"""

from torch import Tensor
from torch.nn.functional import normalize

from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.ridge import compute_class_means, subtract_mean

# The weight of a name's score in the blend, at a reliability of 1.
MAX_NAME_WEIGHT = 0.75
# Margins in cosine similarity. A name is informative if its own class exceeds the mean class by the first margin.
MIN_OWN_CLASS_MARGIN = 0.01
# It is misleading if another class exceeds its own by the second, which is positive because crude renders of a laptop
# can be slightly more similar to "monitor".
MAX_OTHER_CLASS_MARGIN = 0.02
MARGIN_TEMPERATURE = 0.003


def build_prompt(name: str, description: str | None) -> str:
    """Return the text encoder's input for a class, from its `description` if it has one."""
    return f"a photo of {description}." if description else f"a photo of a {name.replace('_', ' ')}."


def estimate_name_reliability(source: LabelledFeatures, name_embeddings: Tensor) -> Tensor:
    """Return the probability [K] that each of `name_embeddings` [K, C] describes its class in `source`."""
    class_means = compute_class_means(normalize(source.features), source.labels, len(name_embeddings))
    similarity = subtract_mean(class_means @ name_embeddings.T, dim=1)  # [class, name]
    own_similarity = similarity.diagonal()
    informative = ((own_similarity - similarity.mean(dim=0) - MIN_OWN_CLASS_MARGIN) / MARGIN_TEMPERATURE).sigmoid()
    misleading = ((similarity.amax(dim=0) - own_similarity - MAX_OTHER_CLASS_MARGIN) / MARGIN_TEMPERATURE).sigmoid()
    # If most names are misleading, the few that pass do so by chance.
    return informative * (1 - misleading) * (1 - misleading.mean())


def blend_name_scores(scores: Tensor, unit_features: Tensor, name_embeddings: Tensor, reliability: Tensor) -> Tensor:
    """Blend `scores` [T, K] with the similarity of `unit_features` [T, C] to `name_embeddings` [K, C].

    The similarities are rescaled to the standard deviation of `scores`, and weighted by `reliability` [K].
    """
    class_weights = reliability + 0.1
    name_scores = unit_features @ name_embeddings.T

    def compute_weighted_std(values: Tensor) -> Tensor:
        return (subtract_mean(values, dim=1).square() * class_weights).mean().sqrt()

    # Each image's mean is dominated by the reliable names.
    image_means = (name_scores * class_weights).sum(dim=1, keepdim=True) / class_weights.sum()
    score_std, name_std = compute_weighted_std(scores), compute_weighted_std(name_scores)
    rescaled = (name_scores - image_means) * score_std / name_std.clamp(min=1e-6)
    return scores.lerp(rescaled, MAX_NAME_WEIGHT * reliability)
