"""The same as `nemo-rl train`, for a recipe with the section `rm`."""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    main(["train", "--algorithm=rm", *sys.argv[1:]])
