# small_images.yaml with twice the width and twice the batch, for a GPU. Its accuracy and time have not been measured.
extends: small_images.yaml
model:
  width: 32
train:
  steps: 4000
  lr: 0.003
  batch: {source: 80, labelled: 32, unlabelled: 176}
