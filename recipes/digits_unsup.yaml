# Digits rendered from fonts to real handwriting, with no real labels. Needs no network.
extends: digits_semi.yaml
data:
  shots: 0
baselines: [source_only]
