title: The objective by iteration, as in the paper's Figure 5
dataset: wiki
methods:
  - {name: oscmfh, tolerance: 0}  # All 40 iterations.
bits: 32
seeds: 5
metrics: [map@100]
rounds: [1]
objective: true
