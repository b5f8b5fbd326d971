"""Write the format-1 .xz and .json fixtures. Run it with oscmfh 0.1.0 only; do not regenerate them.

`anchored` exceeds MESH's 1,000 anchors. Its 1,140 items repeat 60 rows, so that the file compresses well.
`waiting` has only 30 pairs, which that version stored unchanged.
"""

import json
import lzma
import tempfile
from pathlib import Path

import numpy as np

rng = np.random.default_rng(1)
CLASS_IDS = np.arange(60) % 6
IMAGE, TEXT = (rng.normal(size=(6, width))[CLASS_IDS] + rng.normal(0, 0.3, (60, width)) for width in (12, 9))
LABELS = np.array([f"kind {class_id}" for class_id in CLASS_IDS])
REMOVED, UNLEARNED = [3, 1050, 1101, 1125], [7, 1060]


def main():
    from oscmfh import Index

    output_directory = Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        with Index.create(Path(directory) / "anchored.h5", bits=32) as index:
            # First, so that the index numbers its classes in another order than the method does.
            index.add(["early"], IMAGE[5], labels=["only here"])
            for ids in np.split(np.arange(1100), [600]):
                index.add(ids, IMAGE[ids % 60], TEXT[ids % 60], LABELS[ids % 60])
            ids = np.arange(1100, 1120)
            index.add(ids, IMAGE[ids % 60])
            index.add(ids + 20, text=TEXT[(ids + 20) % 60], labels=LABELS[(ids + 20) % 60])
            index.remove(REMOVED)
            index.remove(UNLEARNED, IMAGE[np.remainder(UNLEARNED, 60)], TEXT[np.remainder(UNLEARNED, 60)])
        (output_directory / "anchored.h5.xz").write_bytes(lzma.compress(index.path.read_bytes(), preset=9))
        with Index.create(Path(directory) / "waiting.h5", bits=32) as small:
            small.add(range(30), IMAGE[:30], TEXT[:30], LABELS[:30])
            small.add(range(30, 36), IMAGE[30:36])
        (output_directory / "waiting.h5.xz").write_bytes(lzma.compress(small.path.read_bytes(), preset=9))
        codes, ids = index.codes()
        distances, hits = index.search(TEXT[:6], "text", k=5)
        info = {"codes": codes.tobytes().hex(), "ids": ids.tolist(), "classes": index.classes}
        info |= {"distances": distances.tolist(), "found": hits.tolist()}
        (output_directory / "anchored.json").write_text(json.dumps(info, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
