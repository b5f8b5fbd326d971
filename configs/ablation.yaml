title: The ablation of OSCMFH, as in the paper's Table 7
dataset: mirflickr
methods: [oscmfh-s, oscmfh-u, oscmfh]
bits: [16, 32, 64, 128]
seeds: 5
metrics: [map@100, map]
