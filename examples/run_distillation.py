"""The same as `nemo-rl train`, but a recipe without a teacher is an error."""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    main(["train", "--needs-teacher", *sys.argv[1:]])
