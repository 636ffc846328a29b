#!/usr/bin/env bash
# The installed command, outside the checkout. `make test-installed` runs it.
set -euo pipefail
stored="$(cd "$(dirname "$0")" && pwd)/stored/version_1"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
export LONGSEQ_CACHE="$work/cache"
export HF_HUB_ETAG_TIMEOUT=3600 # As in conftest.py.

cp -r "$stored/run" "$stored/text.txt" .
longseq train --config=run/config.json --workdir=run
longseq inspect --run=run --output=curves.png
longseq demo >demo.json
python - <<'PYTHON'
import json

result = json.load(open("demo.json"))
assert result["held_out_loss"] < result["unigram_loss"] - 0.3, result
PYTHON

longseq convert --source=deepset/tinyroberta-squad2 --attention=cluster_former --output=reader
python - <<'PYTHON'
import longseq

document = "It rained. " * 200 + "Ada wrote the program. " + "It rained. " * 200
answer = longseq.load("reader").answer("Who wrote the program?", document)["prediction"]
assert answer == "Ada", answer
PYTHON
