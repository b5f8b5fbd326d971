title: Frozen database codes, beside the refreshed codes of the same methods
dataset: wiki
methods:
  - doch
  - lemon
  - ohpkl
  - oscmfh
  - {name: oscmfh, frozen_codes: true}
  - mesh
  - {name: mesh, frozen_codes: true}
bits: 32
seeds: 5
metrics: [map, ndcg@100]
ties: expected
rounds: all
