import sys

from decisiond.cli import main

sys.exit(main())
