import sys

from npusim.tools.cli import main

sys.exit(main())
