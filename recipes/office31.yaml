# Office-31, Amazon to webcam, from a local copy (see datasets/office31.yaml). Not measured. Use a GPU.
# The domains are amazon, dslr and webcam. As in the literature, the target is both adapted to and scored,
# with ResNet-50 and SGD. Unlike most papers, the model is the last step's and not the best epoch's.
extends: photos.yaml
data:
  source: office31:amazon
  target: office31:webcam
  test: office31:webcam
  image_size: 224
  fit: stretch
model:
  backbone: torchvision/resnet50
  backbone_options: {weights: IMAGENET1K_V1}
  frozen: false
pseudo_labels: {neighbours: 20}
augment: {flip: true, backdrop: keep}
train:
  steps: 10000
  ramp: 0.2
  optimiser: sgd
  lr: 1e-2
  pretrained_lr: 0.1
  weight_decay: 5e-4
  batch: {source: 32, unlabelled: 32}
