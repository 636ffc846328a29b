"""Converts SemEval-2019's Hyperpartisan XML into train, dev and test JSONL, split 8:1:1.

python scripts/prepare_hyperpartisan.py ARTICLES.xml GROUND_TRUTH.xml OUTPUT_DIRECTORY
"""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree


def main(articles: str, ground_truth: str, output_directory: str) -> None:
    labels = {
        x.get("id"): x.get("hyperpartisan") for x in ElementTree.parse(ground_truth).getroot()
    }
    splits: dict[str, list[str]] = {"train": [], "dev": [], "test": []}
    for index, article in enumerate(ElementTree.parse(articles).getroot()):
        text = f"{article.get('title', '')}\n\n{' '.join(''.join(article.itertext()).split())}"
        record = {"id": article.get("id"), "text": text, "label": labels[article.get("id")]}
        splits[{8: "dev", 9: "test"}.get(index % 10, "train")].append(json.dumps(record) + "\n")
    Path(output_directory).mkdir(parents=True)
    for name, lines in splits.items():
        Path(output_directory, f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
