# DIRL's released protocol: SVHN to MNIST with 1 label per class.
# Deviations, detailed in dirl_digits.yaml: one optimiser in one pass, seeded labels, class-balanced batches,
# division by the standard deviation, shared discriminator layers, the triplet term from step 0, and clipping.
extends: dirl_digits.yaml
data: {source: svhn, target: mnist, test: "mnist:test", shots: 1}
train:
  batch: {source: 40, labelled: 10, unlabelled: 30}
