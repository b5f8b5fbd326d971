title: Learning from flipped labels (symmetric noise)
dataset: wiki
scenario:
  label_flip: [0, 0.2, 0.4]
methods: [doch, oscmfh, lemon, rohlse, ohpkl, mesh]
bits: 32
seeds: 5
metrics: [map, ndcg@100]
ties: expected
