"""Write the format-2 fixtures from generated data. Run it with commit f05a25e only; do not regenerate them.

Each index has labelled pairs, unlabelled pairs, labelled images, unlabelled texts and removed items.
`expected.json` has the results of that commit.
"""

import json
import lzma
import tempfile
from pathlib import Path

import numpy as np

rng = np.random.default_rng(2)
CLASS_IDS = np.arange(200) % 4
_content = 2 * rng.normal(size=(4, 16))[CLASS_IDS] + rng.normal(size=(200, 16))
IMAGE, TEXT = (_content + rng.normal(0, 0.2, _content.shape) for _ in range(2))
LABELS = np.array([f"class {class_id}" for class_id in CLASS_IDS])

# Without the kernel, MESH's Gram matrices are 16 × 16, so that the files are small.
OPTIONS = {
    "mesh": {"method": "mesh", "kernel": False},
    "mesh-shared-space": {"method": "mesh", "kernel": False, "shared_space": True},
    "mesh-no-sketches": {"method": "mesh", "kernel": False, "sketches": False},
    "oscmfh": {"method": "oscmfh", "features": "standard"},
    "oscmfh-shared-space": {"method": "oscmfh", "shared_space": True},
    "oscmfh-no-sketches": {"method": "oscmfh", "sketches": False},
}
QUERY_ROWS = slice(190, 194)


def populate_index(index, can_unlearn):
    # Added first, so that the index and the method order their classes differently.
    index.add("café", IMAGE[3], labels=["class 3"], photos="album/café.jpg")
    for rows in np.split(np.arange(80), [30]):
        index.add(rows, IMAGE[rows], TEXT[rows], LABELS[rows])
    index.add(range(80, 90), IMAGE[80:90], TEXT[80:90])
    index.add(range(90, 100), IMAGE[90:100], labels=LABELS[90:100])
    index.add(range(100, 110), text=TEXT[100:110])
    index.remove([5, 85, 95, 105])
    index.remove([6], *((IMAGE[6], TEXT[6]) if can_unlearn else ()))


def collect_results(index):
    codes, ids = index.codes()
    info = index.info()
    searches = {
        f"{modality} {likeness}": [
            array.tolist() for array in index.search(features[QUERY_ROWS], modality, 5, likeness)
        ]
        for modality, features in (("image", IMAGE), ("text", TEXT))
        for likeness in ((0, 0.5, 1) if info["sketches"] else (0,))
    }
    return {"codes": codes.tobytes().hex(), "ids": ids.tolist(), "info": info, "searches": searches}


def main():
    from oscmfh import Index

    output_directory, expected = Path(__file__).parent, {}
    with tempfile.TemporaryDirectory() as directory:
        for name, options in OPTIONS.items():
            with Index.create(Path(directory) / f"{name}.h5", bits=32, **options) as index:
                populate_index(index, can_unlearn=options["method"] == "mesh")
            (output_directory / f"{name}.h5.xz").write_bytes(lzma.compress(index.path.read_bytes(), preset=9))
            expected[name] = collect_results(Index.open(index.path))
    (output_directory / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
