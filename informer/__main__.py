"""`python -m informer`."""

import sys

from informer._cli import main

if __name__ == "__main__":
    sys.exit(main())
