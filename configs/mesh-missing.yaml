title: MESH against the other online methods, with complete and with incomplete pairs
dataset: wiki
scenario:
  missing_modalities: [0, 0.4, 0.8]
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh]
bits: [16, 64]
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh}
