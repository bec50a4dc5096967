import sys

from obsrt.cli import main

sys.exit(main())
