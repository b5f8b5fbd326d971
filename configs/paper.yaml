title: A paper's experimental section
# paper.tex, in this directory, typesets the results in two columns. docs/reports.md describes each file.
datasets: [wiki, demo]  # Replace the generated demo data with your own.
methods:
  - ocmh
  - ocmfh
  - olsh
  - fomh
  - oash
  - doch
  - lemon
  - oscmfh  # Or your own, such as {name: ./mine.py:Mine, label: Ours}.
bits: [16, 32, 64, 128]
seeds: 3
metrics: [map@100, map, pr:interpolated, precision:curve]
rounds: all
timing: true
report: {ours: oscmfh}
