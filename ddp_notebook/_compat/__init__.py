"""Every use of a private part of another package, and every difference between its versions.

`make lint` keeps such uses out of the other packages, and `tests/contracts` checks each of them.
"""
