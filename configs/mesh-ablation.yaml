title: MESH with one component disabled, on clean and on noisy labels
dataset: wiki
validation: 500
scenario:
  label_noise: [0, 0.2]
methods:
  - mesh
  - {name: mesh, label: No Fourier features, kernel: false}
  - {name: mesh, label: No label noise model, trust_labels: true}
  - {name: mesh, label: No query code optimisation, sweeps: 0}
bits: 16
seeds: 5
metrics: [map, ndcg@100]
report: {ours: mesh}
