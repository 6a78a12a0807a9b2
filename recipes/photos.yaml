# Meshes or renders to photos, from a pretrained backbone. If its frozen features do not separate the source's classes,
# it is fine-tuned on the source, and then adapted. Each `auto` follows from that choice and from the device.
#   dirl-train recipes/photos.yaml data.source=meshes/ data.target=photos/
data:
  image_size: auto
method: dirl
model:
  backbone: timm/vit_small_patch14_dinov2.lvd142m  # offline: add model.weights=FILE
  frozen: auto
  pool: auto
  features: 256
pseudo_labels:
  neighbours: auto
  balance: 0.7
terms:
  marginal: {weight: 0.5, gradient_penalty: 3, noise: 1.5}
  conditional: {weight: 1, gradient_penalty: 3, noise: 1.5}
augment:
  flip: false  # true if a mirror image has the same class
  at_most: {colour: 0.2, noise: 0.15}  # reduced further if they make classes indistinguishable
train:
  steps: auto
  lr: 2e-3
  pretrained_lr: auto
  ramp: auto
