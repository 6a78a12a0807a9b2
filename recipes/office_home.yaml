# Office-Home, clip art to photos, from a local copy (see datasets/office_home.yaml). Not measured. Use a GPU.
# The domains are art, clipart, product and real_world.
extends: office31.yaml
data:
  source: office_home:clipart
  target: office_home:real_world
  test: office_home:real_world
