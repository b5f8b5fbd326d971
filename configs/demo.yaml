title: OSCMFH and MESH on generated multi-label data
dataset: demo
methods: [oscmfh, mesh]
bits: [16, 32, 64]
seeds: 3
metrics: [map@100, ndcg@100]
