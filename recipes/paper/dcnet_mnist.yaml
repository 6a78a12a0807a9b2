# DCNet (Liu et al., CVPR 2018) on one domain: the released ResNet-32 of widths 96, 192 and 384. Use a GPU.
# The data set, optimiser, augmentation and the bottleneck before the classifier are dirl's, not the paper's.
data:
  source: mnist
  test: mnist:test
  image_size: 28
method: source_only
model:
  backbone: dcnet_resnet32
  dcnet: {magnitude: tanh, angular: cosine}
train:
  steps: 5000
  batch: {source: 128}
