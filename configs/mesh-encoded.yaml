title: The deep methods' protocol, with a database that is encoded from features
# Give a MIRFlickr file of image and text embeddings with --set dataset.path=FILE.
# `oscmfh data prepare mirflickr` makes one.
dataset: {path: mirflickr-siglip.h5, queries: 2000, train: 10000}
features: unit
database: encoded
chunk_size: 2000
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh, mesh-net]
bits: 64
seeds: 5
metrics: [map]
report: {ours: mesh-net}
