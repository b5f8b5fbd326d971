title: New classes in five tasks, with an offline fit as the reference
dataset: wiki
scenario:
  tasks: 5
methods: [doch, oscmfh, lemon, ohpkl, mesh]
modes: [online, offline]
bits: 64
seeds: 5
metrics: [map, ndcg@100]
