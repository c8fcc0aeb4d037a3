"""What must be the same on every host, since processes exchange pickles and bytecode."""

import hashlib
import sys
from pathlib import Path


def software() -> str:
    """Python's version, and a digest of the records that this package's processes exchange."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(b"".join(sources)).hexdigest()[:8]
    return f"Python {sys.version_info.major}.{sys.version_info.minor} and ddp_notebook {digest}"
