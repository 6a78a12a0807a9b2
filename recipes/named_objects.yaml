# photos.yaml for classes with descriptive names. It needs: pip install '.[names]'
#   dirl-train recipes/named_objects.yaml data.source=renders/ data.target=photos/
extends: photos.yaml
data:
  descriptions: {}  # text that replaces a class name, such as {PN-4711: a brass hex nut}
model:
  backbone: siglip/base-patch16-224
  frozen: true  # the text embeddings match only the pretrained backbone
  pool: own
pseudo_labels:
  names: true
