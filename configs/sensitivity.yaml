title: Sensitivity to λ, μ and γ, as in the paper's Figure 4
# The paper scores this sweep on the test queries. To choose a value, add `validation: 500`.
dataset: wiki
methods:
  - {name: oscmfh, lambda: [1e-4, 1e-3, 1e-2, 0.1, 0.5, 0.9, 0.99]}
  - {name: oscmfh, mu: [1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100]}
  - {name: oscmfh, gamma: [1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100]}
bits: 32
seeds: 5
metrics: [map@100]
