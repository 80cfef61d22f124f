import sys

from samebits.deploy.cli import main

sys.exit(main())
