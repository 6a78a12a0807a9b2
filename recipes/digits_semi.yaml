# Digits rendered from fonts to real handwriting, with one real label per class. Needs no network.
data:
  source: fonts
  target: sklearn_digits
  shots: 1
  test: sklearn_digits:test
  image_size: 16
  class_prior: uniform  # all ten digits occur, about equally often
method: dirl
baselines: [source_only, source_target]
# These two sections enforce class_prior strongly. If the proportions are unknown, remove them and class_prior.
pseudo_labels:
  balance: 3
terms:
  marginal: {weight: 0.3}
train:
  steps: 1500
