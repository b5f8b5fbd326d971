title: mAP against the number of iterations, as in the paper's Figure 6
dataset: mirflickr
methods:
  - {name: oscmfh, tolerance: 0, iterations: [1, 2, 3, 5, 10, 20, 40]}
bits: 32
seeds: 5
metrics: [map@100]
rounds: [1, 2, 3, 4]
