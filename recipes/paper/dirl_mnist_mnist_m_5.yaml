# DIRL's released protocol: MNIST to MNIST-M with 5 labels per class.
# Deviations, detailed in dirl_digits.yaml: one optimiser in one pass, seeded labels, class-balanced batches,
# division by the standard deviation, shared discriminator layers, the triplet term from step 0, and clipping.
# MNIST-M is rebuilt here, so its patches are not the release's.
extends: dirl_digits.yaml
data: {source: mnist, target: mnist_m, test: "mnist_m:test", shots: 5}
train:
  batch: {source: 200, labelled: 50, unlabelled: 150}
