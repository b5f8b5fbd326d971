title: Learning from partly labelled chunks, by OHPKL's protocol
dataset: wiki
scenario:
  hidden_labels: [0, 0.2, 0.4]
methods: [doch, oscmfh, lemon, rohlse, rohlse-nuswide, rohlse-iapr, ohpkl, ocean, ochmm, docmh, mesh]
bits: 64
seeds: 5
metrics: [map, ndcg@100]
