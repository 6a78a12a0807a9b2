# DIRL's released digits protocol (Tanwani, CoRL 2020), for MNIST to SVHN at 10 labels per class.
# The dirl_SOURCE_TARGET_K.yaml recipes beside it extend it.
#
# Deviations from the release:
# - One Adam makes both updates in one pass, where the release alternates two.
# - The labels are a seeded sample, not the first k of each class, and batches are class-balanced.
# - Each channel is divided by its standard deviation, not its variance.
# - The class discriminators share their hidden layers.
# - Only the two alignment terms wait for step 300. The triplet term is on from the start.
# - Gradients are clipped. With no normalisation layer, one very large gradient can leave the head's units dead.
data:
  source: mnist
  target: svhn
  test: svhn:test
  shots: 10
  image_size: 28
  grey: false
method: dirl
terms:
  labelled: {weight: 1}
  marginal: {weight: 1, hidden: [100, 50]}
  conditional: {weight: 1, hidden: [100, 50]}
  triplet: {weight: 1, sigma_squared: [0.02, 0.2, 1.0, 2.2], margin: 0.6, divide_by_batch: true}
  consistency: {weight: 0}
pseudo_labels: {enabled: false}
model:
  backbone: dirl_digits
  features: 128
  feature_norm: false
  normalise: channel
  head_options: {hidden: [100, 50]}
augment:
  {rotation: 0, scale: 0, stretch: 0, shear: 0, shift: 0, grey: 0, colour: 0, contrast: 0, brightness: 0,
   blur: 0, sharpen: 0, noise: 0, cutout: 0, backdrop: keep}
train:
  steps: 10000
  batch: {source: 400, labelled: 100, unlabelled: 300}
  lr: 1e-3
  weight_decay: 0
  clip_norm: 5
  schedule: constant
  warmup: 0
  delay: 0.03
  ramp: 0
  average: 0
