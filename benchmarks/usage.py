"""Runs the command in its arguments, and prints its CPU seconds and peak bytes.

On Linux a child's peak memory starts at its parent's, so the bench itself must not be the parent.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    sys.exit(status)
