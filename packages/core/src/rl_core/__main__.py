import sys

from rl_core._cli import main

if __name__ == "__main__":
    sys.exit(main())
