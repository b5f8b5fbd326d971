title: MESH against the other online methods, with hidden labels
dataset: wiki
scenario:
  hidden_labels: [0.2, 0.8]
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh]
bits: [16, 64]
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh}
