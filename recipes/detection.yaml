# Find the parts in whole frames, from meshes, transparent renders or annotated simulated scenes. No real boxes are needed.
#   dirl-train recipes/detection.yaml data.source=meshes/ data.target=frames/
# The steps, batch sizes and image sizes follow from the device, unless they are set.
task: detection
data:
  image_size: 112  # of the crops that the second stage reads
method: dirl
model:
  backbone: timm/vit_small_patch14_dinov2.lvd142m  # offline: add model.weights=FILE
  pool: centre
  features: 256
detection:
  object_size: auto  # or [smallest, largest], as fractions of the frame's longer side
  boxes: 24  # the most parts that one frame can have
  threshold: 0.5
train:
  lr: 2e-3
  schedule: trapezoid
  average: 0.04
  ramp: 0.02
  clip_norm: 5
