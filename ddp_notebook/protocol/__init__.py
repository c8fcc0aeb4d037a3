"""What a kernel and its coordinator say to each other, and how they find each other.

Kept ranks may run another version of the package than the kernel. So only JSON passes between the
two, and `VERSION` changes whenever an older coordinator would misread a newer kernel.
"""

VERSION = 1
