title: The DSMFH poster's Table I and precision–recall curves
dataset: mirflickr
chunk_size: all
order: file
ties: order  # The published scores' convention, even if the file is sorted by class.
methods:
  - cmfh
  - fsh
  - sdmfh
  - gsfh
  - lcmfh
  - dsmfh
  - dsmfh-kernel
  # SCM learns no codes for the database, only hash functions.
  - {name: scm, database: encoded}
  - {name: fsh, database: encoded}
  # The poster's SCM and FSH rows match image→image and text→text retrieval.
  - {name: scm, database: same-modality}
  - {name: fsh, database: same-modality}
bits: [24, 48, 96, 128]
seeds: 5
metrics: [map, pr]
