"""The same as `nemo-rl train`, for a recipe with the section `dpo`."""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    main(["train", "--algorithm=dpo", *sys.argv[1:]])
