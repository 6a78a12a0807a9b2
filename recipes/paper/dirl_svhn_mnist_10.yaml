# DIRL's released protocol: SVHN to MNIST with 10 labels per class.
# Deviations, detailed in dirl_digits.yaml: one optimiser in one pass, seeded labels, class-balanced batches,
# division by the standard deviation, shared discriminator layers, the triplet term from step 0, and clipping.
extends: dirl_digits.yaml
data: {source: svhn, target: mnist, test: "mnist:test", shots: 10}
train:
  batch: {source: 400, labelled: 100, unlabelled: 300}
