title: MESH against the other online methods, with frozen codes, on clean and on flipped labels
dataset: wiki
frozen_codes: true
scenario:
  label_flip: [0, 0.2]
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh-frozen]
bits: [16, 64]
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh-frozen}
