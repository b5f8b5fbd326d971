title: All online methods, as in the paper's Table 2
dataset: wiki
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
bits: [16, 32, 64, 128]
seeds: 5
metrics: [map@100, map, ndcg@100]
