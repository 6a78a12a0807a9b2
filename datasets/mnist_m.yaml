title: MNIST-M, 60,000 + 10,000 MNIST digits blended with colour photos, 28 px
origin: >-
  Built on demand as |patch - digit|, with random patches of BSDS500's training photos. The patches
  are not those of the authors' own copy, so figures on the two differ slightly.
credit: Ganin and Lempitsky, 2015. Photos from Arbelaez, Maire, Fowlkes and Malik, 2011; digits from MNIST.
licence: Those of MNIST and of BSDS500 (non-commercial research and education).
loader: mnist_m
splits:
  train:
    options: {split: train, photos: BSR_bsds500.tgz, seed: 0}
    downloads: &photos
      - file: BSR_bsds500.tgz
        url: https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/BSR/BSR_bsds500.tgz
        md5: null  # not recorded, so this download is not checked
  test:
    options: {split: test, photos: BSR_bsds500.tgz, seed: 1}
    downloads: *photos
