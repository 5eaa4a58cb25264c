import sys

from dedup_transforms.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
