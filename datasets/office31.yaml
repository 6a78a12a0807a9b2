title: Office-31, three domains of 31 office objects
origin: https://faculty.cc.gatech.edu/~judy/domainadapt/
credit: Saenko, Kulis, Fritz and Darrell, 2010
licence: See the origin.
loader: local  # class directories are in DOMAIN/images, or directly in DOMAIN; a local copy has no checksum
splits:
  amazon: {folders: [amazon/images, amazon]}
  dslr: {folders: [dslr/images, dslr]}
  webcam: {folders: [webcam/images, webcam]}
