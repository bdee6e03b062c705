"""The same as `nemo-rl train`."""

import sys

from nemo_rl.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
