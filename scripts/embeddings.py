"""Compare what `init` and `deploy` make of a sentence-transformers model with that library's own embeddings.

python scripts/embeddings.py [ID]

It needs `pip install sentence-transformers`. The texts go in as one padded batch, from empty to over the model's limit.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import enginesmith
import numpy as np
from enginesmith.cli import init

TEXTS = [
    "",
    "Yes.",
    "  The cat sat on the mat.  ",
    "Où est la bibliothèque ? 図書館はどこですか",
    "An engine is a model in the form that an inference runtime executes, such as OpenVINO on a CPU.",
    "It went on and on, " * 200,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", metavar="ID")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        init.run(f"hf:{name}", config := Path(folder, "model.yaml"), verbose=False)
        enginesmith.deploy(config, out := Path(folder, "out"), overrides=["benchmark=false"])

        from sentence_transformers import SentenceTransformer

        library = SentenceTransformer(name, device="cpu")
        for texts in (TEXTS[:-1], TEXTS):
            tokens = dict(library.tokenizer(texts, padding=True, truncation=True, return_tensors="np"))
            with enginesmith.load(out) as engine:
                difference = np.abs(engine(tokens)["embedding"] - library.encode(texts)).max()
            print(f"tokens in each text: {tokens['attention_mask'].sum(1)}, largest difference: {difference:.1e}")


if __name__ == "__main__":
    main()
