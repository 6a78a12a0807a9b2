title: Office-Home, four domains of 65 everyday objects
origin: https://www.hemanthdv.org/officeHomeDataset.html
credit: Venkateswara, Eusebio, Chakraborty and Panchanathan, 2017
licence: Non-commercial research and education; see the origin.
loader: local  # the contents of OfficeHomeDataset_10072016; a local copy has no checksum
splits:
  art: {folders: [Art]}
  clipart: {folders: [Clipart]}
  product: {folders: [Product]}
  real_world: {folders: [Real World, Real_World, RealWorld]}
