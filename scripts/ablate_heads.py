"""Which attention heads matter? The same as `lnf-lens ablate`; see `--help`."""

import sys

from lnf_lens.cli import main

if __name__ == "__main__":
    main(["ablate", *sys.argv[1:]])
