name: small_images
data:
  source:
  - source.npz
  target:
  - target.npz
  labelled: null
  shots: 2
  test:
  - test.npz
  class_prior: null
  image_size:
  - 16
  - 16
  fit: pad
  grey: auto
  source_format: auto
  target_format: auto
  source_include: null
  target_include: null
  source_range: null
  target_range: null
  target_region: null
  boxes:
    margin: 0.1
    min_size: 8
    max_occlusion: 0.8
  columns: {}
  class_names: {}
  descriptions: {}
  max_frames: 1000
  depth: auto
  alpha: auto
  skip_bad: false
method: dirl
baselines: []
terms:
  marginal:
    weight: 0.3
    loss: marginal
    hidden:
    - 128
    - 128
  conditional:
    weight: 0.3
    loss: conditional
    hidden:
    - 128
    - 128
  consistency:
    weight: 4.0
    loss: consistency
  source:
    weight: 1.0
    loss: source
  labelled:
    weight: 0.5
    loss: labelled
  triplet:
    weight: 0.3
    loss: triplet
    sigma_squared: 0.5
    margin: 1.0
    divide_by_batch: false
pseudo_labels:
  enabled: true
  threshold: 0.97
  starved: 0.0
  neighbours: 0
  names: false
  balance: 0.5
model:
  backbone: chroma_net
  backbone_options: {}
  width: 4
  pretrained: false
  weights: null
  frozen: false
  decouple: false
  dcnet:
    magnitude: tanh
    angular: cosine
    weighting: none
    alpha: 1.0
    beta: 0.5
    k: 0.3
    learn:
    - radius
    project_every: 100
    weighted_gradients: false
    orthonormality: 5.0e-06
  normalise: channel
  pool: own
  features: 8
  feature_norm: true
  head: linear
  head_options:
    hidden: []
frozen:
  views: 0
  images: 20000
render:
  views: null
  size: null
  up: null
  resting: false
  elevation: null
  roll: 15.0
  colours: auto
  scale: auto
  seed: 0
augment:
  flip: false
  flip_vertical: false
  invert: false
  backdrop: keep
  backgrounds: true
  background_folder: null
  real_backgrounds: 0.0
  clutter: 0.0
  framing: free
  resolution:
  - 1.0
  - 1.0
  object_size:
  - 0.55
  - 0.95
  object_shade: 0.85
  rotation: 17.0
  scale: 0.3
  stretch: 0.5
  shear: 0.25
  shift: 0.1
  edges: reflect
  grey: 0.2
  colour: 0.4
  contrast: 0.5
  brightness: 0.4
  thickness: 0.6
  blur: 0.25
  sharpen: 0.2
  noise: 0.2
  cutout: 0.2
  strong_share: 0.9
  weak: 0.25
camera:
  effects: []
  share: 0.5
  pool: 2048
train:
  steps: 90
  seed: 0
  device: cpu
  precision: fp32
  cuda_graph: true
  fuse: auto
  batch:
    source: 12
    labelled: 6
    unlabelled: 8
  lend: 0.8
  focus: 0.75
  optimiser: muon
  lr: 0.02
  pretrained_lr: null
  weight_decay: 0.05
  clip_norm: null
  schedule: trapezoid
  warmup: 0.05
  delay: 0.4
  ramp: 0.4
  average: 0.02
  checkpoint_seconds: 0.0
log:
  curve_points: 2
  snapshots: 0
  embedded: 500
  report: false
