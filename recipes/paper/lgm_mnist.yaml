# L-GM (Wan et al., CVPR 2018) on one domain, with the released MNIST margin and likelihood weight.
# The network, optimiser and augmentation are dirl's, not the paper's.
data:
  source: mnist
  test: mnist:test
  image_size: 28
method: source_only
model:
  head: lgm
  head_options: {margin: 1.0, likelihood_weight: 0.001}
train:
  steps: 5000
  batch: {source: 128}
