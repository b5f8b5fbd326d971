title: Training time, online against offline, as in the paper's Table 6
dataset: mirflickr
methods: [oscmfh]
bits: [16, 32, 64, 128]
seeds: 5
metrics: [map@100]
modes: [online, offline]
