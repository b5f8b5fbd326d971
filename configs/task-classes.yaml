title: New classes in three given tasks, the same for every seed
dataset: wiki
scenario:
  task_classes: [[1, 2, 3, 4], [5, 6, 7], [8, 9, 10]]  # Wiki's class ids.
methods: [doch, oscmfh, lemon, ohpkl, mesh]
bits: 32
seeds: 5
metrics: [map, ndcg@100]
