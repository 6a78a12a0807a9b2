title: Real handwritten digits, 8 px grey
origin: >-
  The 1,797 images that scikit-learn ships, which are the test set of UCI's Optical Recognition of
  Handwritten Digits. The first 1,200 are the train split and the last 597 are held out. Needs no network.
credit: E. Alpaydin and C. Kaynak, 1998
licence: CC BY 4.0
loader: sklearn_digits
splits:
  train: {options: {start: 0, stop: 1200}}
  test: {options: {start: 1200, stop: 1797}}
