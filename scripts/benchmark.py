"""Speed against baselines. The same as `lnf-lens benchmark`; see `--help`."""

import sys

from lnf_lens.cli import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])
