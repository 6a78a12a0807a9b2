# DIRL's released protocol: MNIST to USPS with 5 labels per class.
# Deviations, detailed in dirl_digits.yaml: one optimiser in one pass, seeded labels, class-balanced batches,
# division by the standard deviation, shared discriminator layers, the triplet term from step 0, and clipping.
extends: dirl_digits.yaml
data: {source: mnist, target: usps, test: "usps:test", shots: 5}
train:
  batch: {source: 200, labelled: 50, unlabelled: 150}
