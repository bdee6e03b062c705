"""The same as `nemo-rl train`, for a recipe with the section `ppo`."""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    main(["train", "--algorithm=ppo", *sys.argv[1:]])
