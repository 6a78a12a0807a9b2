# Small images (about 16 to 64 px), trained from scratch. At 32 px it takes up to 15 minutes on one core.
#   dirl-train recipes/small_images.yaml data.source=renders/ data.target=photos/
data:
  image_size: 32
method: dirl
model:
  backbone: chroma_net
  head: linear
augment:
  flip: false    # true if a mirror image has the same class
  invert: false  # true if light-on-dark has the same class as dark-on-light
  # These are reduced if they make classes indistinguishable.
  at_most: {stretch: 0.5, thickness: 0.6, blur: 0.25, noise: 0.2, cutout: 0.2}
  strong_share: 0.9
terms:
  marginal: {weight: 0.3}
  conditional: {weight: 0.3}
  consistency: {weight: 4}
train:
  steps: 3300
  batch: {source: 40, unlabelled: 88}
  lend: 0.8  # the fraction of unlabelled rows reassigned to the source during the delay
  focus: 0.75  # the fraction of source rows sampled from hard classes
  optimiser: muon
  lr: 0.008
  schedule: trapezoid
  delay: 0.4  # until the first pseudo-labels
  ramp: 0.4   # slow, or early pseudo-label errors are learnt before later rounds correct them
