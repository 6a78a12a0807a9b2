# VisDA-2017, renders to photos, from a local copy (see datasets/visda2017.yaml). Not measured. Use a GPU.
# As in the literature, the validation photos are both adapted to and scored. The usual metric is balanced accuracy.
extends: office31.yaml
data:
  source: visda2017:train
  target: visda2017:validation
  test: visda2017:validation
train:
  steps: 20000
  lr: 1e-3
