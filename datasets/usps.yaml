title: USPS, 7,291 + 2,007 handwritten digits, 16 px grey
origin: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass.html#usps
credit: Hull, 1994
licence: See the origin.
loader: torchvision
splits:
  train:
    options: {dataset: USPS, train: true}
    downloads:
      - file: usps.bz2
        url: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/usps.bz2
        md5: ec16c51db3855ca6c91edd34d0e9b197
  test:
    options: {dataset: USPS, train: false}
    downloads:
      - file: usps.t.bz2
        url: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/usps.t.bz2
        md5: 8ea070ee2aca1ac39742fdd1ef5ed118
