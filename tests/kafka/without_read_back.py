"""The command, broken: a start doesn't restore its keys. The checker must notice."""

import sys

from dedup_transforms.cli.main import main
from dedup_transforms.kafka.protocol.lane import Lane

if __name__ == "__main__":
    Lane.restore = lambda *_: iter(())
    sys.exit(main())
