"""`python -m layerboard`."""

import sys

from layerboard.cli import main

if __name__ == "__main__":
    sys.exit(main())
