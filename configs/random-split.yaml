title: Each seed with queries of its own
dataset: wiki
scenario:
  split: random
methods: [doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, ocean, ochmm, docmh, mesh]
bits: 64
seeds: 5
metrics: [map, ndcg@100]
