title: MESH against the other online methods, with frozen codes and new classes in five tasks
dataset: wiki
frozen_codes: true
scenario:
  tasks: 5
methods:
  [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, docmh,
   ocean, ochmm, mesh-frozen]
bits: [16, 64]
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh-frozen}
