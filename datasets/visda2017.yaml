title: VisDA-2017 classification, renders and photos of 12 classes
origin: https://ai.bu.edu/visda-2017/
credit: Peng, Usman, Kaushik, Hoffman, Wang and Saenko, 2017
licence: Non-commercial research and education; see the origin.
loader: local  # unpack train.tar and validation.tar; a local copy has no checksum
splits:
  train: {folders: [train]}
  validation: {folders: [validation]}
