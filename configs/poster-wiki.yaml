title: The DSMFH poster's Table I and precision–recall curves
dataset: wiki
chunk_size: all
order: file
methods:
  - cmfh
  - scm
  - fsh
  - sdmfh
  - {name: gsfh, anchors: 50}  # Its released setting for Wiki.
  - lcmfh
  - dsmfh
  - dsmfh-kernel
  # The poster's SCM and FSH rows turn out to be image→image and text→text retrieval.
  - {name: scm, database: same-modality}
  - {name: fsh, database: same-modality}
bits: [24, 48, 96, 128]
seeds: 5
metrics: [map, pr]
