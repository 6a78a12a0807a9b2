title: SVHN, 73,257 + 26,032 house numbers, 32 px colour
origin: http://ufldl.stanford.edu/housenumbers/
credit: Netzer, Wang, Coates, Bissacco, Wu and Ng, 2011
licence: Non-commercial use only.
loader: torchvision
splits:
  train:
    options: {dataset: SVHN, split: train}
    downloads:
      - file: train_32x32.mat
        url: http://ufldl.stanford.edu/housenumbers/train_32x32.mat
        md5: e26dedcc434d2e4c54c9b2d4a06d8373
  test:
    options: {dataset: SVHN, split: test}
    downloads:
      - file: test_32x32.mat
        url: http://ufldl.stanford.edu/housenumbers/test_32x32.mat
        md5: eb5a983be6a315427106f1b164d9cef3
