# RBF-Softmax (Zhang et al., ECCV 2020) on one domain.
# Gamma and the scale are dirl's defaults, as are the network, optimiser and augmentation.
data:
  source: mnist
  test: mnist:test
  image_size: 28
method: source_only
model:
  head: rbf
train:
  steps: 5000
  batch: {source: 128}
