title: MNIST, 60,000 + 10,000 handwritten digits, 28 px grey
origin: http://yann.lecun.com/exdb/mnist/
credit: LeCun, Bottou, Bengio and Haffner, 1998
licence: See the origin.
loader: torchvision
splits:
  train:
    options: {dataset: MNIST, train: true}
    downloads: &all  # torchvision opens neither split without all four
      - file: MNIST/raw/train-images-idx3-ubyte.gz
        url: https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
        md5: f68b3c2dcbeaaa9fbdd348bbdeb94873
      - file: MNIST/raw/train-labels-idx1-ubyte.gz
        url: https://ossci-datasets.s3.amazonaws.com/mnist/train-labels-idx1-ubyte.gz
        md5: d53e105ee54ea40749a09fcbcd1e9432
      - file: MNIST/raw/t10k-images-idx3-ubyte.gz
        url: https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz
        md5: 9fb629c4189551a2d022fa330f9573f3
      - file: MNIST/raw/t10k-labels-idx1-ubyte.gz
        url: https://ossci-datasets.s3.amazonaws.com/mnist/t10k-labels-idx1-ubyte.gz
        md5: ec29112dd5afa0611ce80d1b7f02629c
  test:
    options: {dataset: MNIST, train: false}
    downloads: *all
