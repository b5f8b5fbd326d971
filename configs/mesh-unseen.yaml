title: An encoded database without the training rows
# Give a MIRFlickr file of image and text embeddings with --set dataset.path=FILE.
dataset:
  path: mirflickr-siglip.h5
  keys: {train_rows: first 10000, database_rows: 10001-14500, query_rows: last 2000}
features: unit
chunk_size: 2000
methods: [doch, mesh, mesh-net]
bits: 64
seeds: 2
metrics: [map]
report: {ours: mesh-net}
