# What `oscmfh tables` runs; definition.py documents the keys.
# Each section is a directory of results/suite/, with a subdirectory for each dataset.

datasets:
  - name: wiki
    source: wiki
    hint: Download it with `oscmfh data fetch wiki`.
  - name: mirflickr
    source: mirflickr
    hint: Download it with `oscmfh data fetch mirflickr`.
  - name: edges
    approximates: mirflickr
    source: &edges
      path: mirflickr/mirflickr-edges.mat
      queries: 836
      title: MIRFlickr-edges
      description: MIRFlickr-25K's tags and labels with our own edge histograms, other features than the paper's
    hint: &extra It has no public download; docs/datasets.md describes how it was made.
  - name: edges-pca
    approximates: mirflickr
    source: {<<: *edges, title: MIRFlickr-edges-PCA}
    has_reduced_tags: true
    hint: *extra
  - name: resnet18
    source:
      path: mirflickr/mirflickr-resnet18.h5
      queries: 836
      title: MIRFlickr-ResNet
      description: MIRFlickr-25K's tags and labels with our own ResNet-18 features of thumbnails, not the paper's
    hint: *extra
  - name: siglip
    source: &siglip
      path: mirflickr/mirflickr-siglip.h5
      queries: 836
      title: MIRFlickr-SigLIP
      description: MIRFlickr-25K's labels with our own SigLIP features of thumbnails and tags, not the paper's
    hint: *extra
  - name: siglip-10k
    source: {<<: *siglip, queries: 2000, train: 10000, title: MIRFlickr-SigLIP-10k}
    hint: *extra
  - name: nuswide
    source: nuswide
    hint: Convert its authors' release with `oscmfh data prepare nuswide DIR`.
  - name: mscoco
    approximates: mscoco  # The paper's features are not public, so `data prepare` follows its description.
    source: mscoco
    hint: Convert its authors' release with `oscmfh data prepare mscoco DIR`.
  - name: mscoco-vgg16
    approximates: mscoco
    source:
      path: mscoco/mscoco-vgg16.h5
      queries: 7762
      title: MSCOCO-VGG16
      description: MSCOCO by the paper's recipe, with our own VGG-16 and bag-of-words features, not the paper's
    hint: *extra

sections:
  - name: methods
    title: The paper's comparison of methods, with LEMON and MESH added
    runs: {wiki: [wiki], mirflickr: [mirflickr, edges], nuswide: [nuswide], mscoco: [mscoco]}
  - name: table-3-approximation
    title: An approximation of Table 3
    runs: {mirflickr: [edges-pca]}
    published_table: 3
    overrides: {chunk_size: 2000, methods: [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh]}
  - name: table-5-approximation
    title: An approximation of Table 5
    runs: {mscoco: [mscoco-vgg16]}
    published_table: 5
    overrides: {chunk_size: 2000, methods: [ocmh, ocmfh, olsh, fomh, oash, doch, oscmfh]}
  - name: time
    title: "Table 6: training time, online against offline"
    runs: {time: [mirflickr, edges, wiki]}
    published_table: 6
  - name: ablation
    title: "Table 7: the ablation"
    runs: {ablation: [mirflickr, edges, wiki]}
    published_table: 7
  - name: rounds
    title: "Figures 2–3: mAP after each round"
    runs: {rounds: [wiki, mirflickr, edges, nuswide]}
    are_figures_first: true
  - name: sensitivity
    title: "Figure 4: sensitivity to λ, μ and γ"
    runs: {sensitivity: [wiki, mirflickr, edges, nuswide, mscoco, mscoco-vgg16]}
    are_figures_first: true
  - name: convergence
    title: "Figure 5: the objective by iteration"
    runs: {convergence: [wiki, mirflickr, edges, nuswide, mscoco, mscoco-vgg16]}
    are_figures_first: true
  - name: iterations
    title: "Figure 6: mAP against the number of iterations"
    runs: {iterations: [wiki, mirflickr, edges]}
    are_figures_first: true
  - name: poster
    title: "The DSMFH poster: Table I and its precision–recall curves"
    runs: {poster-wiki: [wiki], poster-mirflickr: [mirflickr], poster-nuswide: [nuswide]}
  - {name: noisy-labels, title: Noisy labels, runs: {noisy-labels: [wiki]}}
  - {name: hidden-labels, title: Hidden labels, runs: {hidden-labels: [wiki]}}
  - {name: tasks, title: New classes in five tasks, runs: {tasks: [wiki]}}
  - {name: random-split, title: A split for each seed, runs: {random-split: [wiki]}}
  - {name: frozen-codes, title: Frozen database codes, runs: {frozen-codes: [wiki]}}
  - {name: missing-modalities, title: Missing modalities, runs: {missing-modalities: [wiki]}}
  - {name: label-flip, title: Flipped labels, runs: {label-flip: [wiki]}}
  - {name: task-classes, title: New classes in three given tasks, runs: {task-classes: [wiki]}}
  # The same on the MIRFlickr sets, where a run costs several times as much.
  - name: noisy-labels-mirflickr
    title: Noisy labels, with fewer methods and seeds
    runs: {noisy-labels: &sets [edges, resnet18, siglip]}
    overrides: {scenario.label_noise: [0, 0.2], methods: &five [oscmfh, lemon, rohlse, ohpkl, mesh], seeds: 2}
  - name: hidden-labels-mirflickr
    title: Hidden labels, with fewer methods and seeds
    runs: {hidden-labels: *sets}
    overrides: {scenario.hidden_labels: [0, 0.2], methods: *five, seeds: 2}
  - name: tasks-mirflickr
    title: New classes in five tasks, with fewer methods and seeds
    runs: {tasks: *sets}
    overrides: &fewest {methods: [oscmfh, lemon, mesh], seeds: 1}
  - name: random-split-mirflickr
    title: A split for each seed, with fewer methods and seeds
    runs: {random-split: *sets}
    overrides: *fewest
  - name: frozen-codes-mirflickr
    title: Frozen database codes, with fewer methods and seeds
    runs: {frozen-codes: [edges]}
    overrides:
      methods: [lemon, oscmfh, {name: oscmfh, frozen_codes: true}, mesh, {name: mesh, frozen_codes: true}]
      seeds: 2
  - name: missing-modalities-mirflickr
    title: Missing modalities, with fewer methods and seeds
    runs: {missing-modalities: [edges]}
    overrides: {<<: *fewest, scenario.missing_modalities: [0, 0.4]}
  - name: label-flip-mirflickr
    title: Flipped labels, with fewer methods and seeds
    runs: {label-flip: [edges]}
    overrides: {<<: *fewest, scenario.label_flip: [0, 0.4]}
  - name: task-classes-mirflickr
    title: New classes in three given tasks, with fewer methods and seeds
    runs: {task-classes: [edges]}
    overrides:
      <<: *fewest
      scenario.task_classes:
        - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14]
        - [15, 16, 17, 18, 19]
        - [20, 21, 22, 23]
  - {name: mesh-noise, title: "MESH against every online method: noisy labels", runs: {mesh-noise: [wiki]}}
  - {name: mesh-hidden, title: "MESH against every online method: hidden labels", runs: {mesh-hidden: [wiki]}}
  - {name: mesh-tasks, title: "MESH against every online method: five tasks", runs: {mesh-tasks: [wiki]}}
  - {name: mesh-ablation, title: MESH with one component disabled, runs: {mesh-ablation: [wiki]}}
  - name: mesh-mscoco
    title: MESH against five online methods, with 80 classes
    runs: {mscoco: [mscoco-vgg16]}
    overrides: {chunk_size: 2000, methods: [olsh, oash, doch, oscmfh, lemon, mesh], seeds: 1}
  - name: mesh-encoded
    title: The deep methods' protocol, with fewer methods and seeds
    runs: {mesh-encoded: [siglip-10k]}
    overrides: {methods: [doch, ochmm, ocean, mesh, mesh-net], seeds: 2}

exhibits:
  - title: "Table 1: the training sets and their chunks"
    datasets: &all-four [wiki, mirflickr, nuswide, mscoco]
    sections: [table-3-approximation, table-5-approximation, methods]
    table: "1"
  - {title: "Table 2: mAP on Wiki", datasets: [wiki], sections: [methods], table: "2"}
  - {title: "Table 3: mAP on MIRFlickr", datasets: [mirflickr], sections: [table-3-approximation, methods], table: "3"}
  - {title: "Table 4: mAP on NUS-WIDE", datasets: [nuswide], sections: [methods], table: "4"}
  - {title: "Table 5: mAP on MSCOCO", datasets: [mscoco], sections: [table-5-approximation, methods], table: "5"}
  - {title: "Table 6: training time, online against offline", datasets: [mirflickr], sections: [time], table: "6"}
  - {title: "Table 7: the ablation", datasets: [mirflickr], sections: [ablation], table: "7"}
  - title: "Figure 2: mAP after each round on MIRFlickr"
    datasets: [mirflickr]
    sections: [rounds]
    figure: rounds-map-100
    summary: &rounds nearly every method's mAP rises as chunks arrive, and OSCMFH's is highest at 16, 32 and 64 bits.
  - title: "Figure 3: mAP after each round on NUS-WIDE"
    datasets: [nuswide]
    sections: [rounds]
    figure: rounds-map-100
    summary: *rounds
  - title: "Figure 4: sensitivity to λ, μ and γ"
    datasets: *all-four
    sections: [sensitivity]
    figure: sweep-map-100-32
    summary: >-
      at 32 bits, mAP is flat for λ up to 0.9 and then falls in text→image, most on MSCOCO. It is flat for μ and γ
      from 0.001 to 0.1, and falls sharply above 1.
  - title: "Figure 5: the objective by iteration"
    datasets: *all-four
    sections: [convergence]
    figure: objective
    summary: on the first chunk at 32 bits, the objective levels off by iteration 20 on each dataset.
  - title: "Figure 6: mAP against the number of iterations"
    datasets: [mirflickr]
    sections: [iterations]
    figure: sweep-map-100-32
    summary: mAP levels off by 10 iterations in round 1, and by 5 in rounds 2 to 4.
  - title: "The DSMFH poster: Table I and its precision–recall curves"
    datasets: [wiki, mirflickr, nuswide]
    sections: [poster]
    table: poster
    figure: precision-recall
