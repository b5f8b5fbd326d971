title: mAP after each round, as in the paper's Figures 2 and 3
dataset: mirflickr
methods:
  - ocmh
  - ocmfh
  - olsh
  - fomh
  - oash
  - doch
  - oscmfh
  - {name: lemon, group: Not in the paper}
  - {name: mesh, group: Not in the paper}
bits: [16, 32, 64]
seeds: 5
metrics: [map@100]
rounds: all
