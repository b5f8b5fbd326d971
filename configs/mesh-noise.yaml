title: MESH against the other online methods, on clean and on noisy labels
dataset: wiki
scenario:
  label_noise: [0, 0.2]
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh]
bits: [16, 64]
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh}
