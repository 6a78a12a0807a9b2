title: Digits rendered from fonts, 32 px grey
origin: Drawn on demand with the DejaVu, STIX and Computer Modern fonts that matplotlib ships. Needs no network.
credit: The DejaVu fonts team and Bitstream; the STIX Fonts project; Donald Knuth and Basil Malyshev (BaKoMa)
licence: The fonts stay under their own free licences, which come with matplotlib. dirl ships no images.
loader: fonts
splits:
  train: {options: {count: 6000, seed: 0}}
  test: {options: {count: 1000, seed: 1}}
