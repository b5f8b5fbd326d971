title: Learning from rows that lack their image or their text
dataset: wiki
scenario:
  missing_modalities: [0, 0.2, 0.4, 0.8]
methods: [doch, oscmfh, lemon, ohpkl, mesh]
bits: 32
seeds: 5
metrics: [map, ndcg@100]
ties: expected
