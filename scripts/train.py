"""`longseq train`, for schedulers and debuggers that require a script path."""

import sys

from longseq.cli.main import run

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    run()
