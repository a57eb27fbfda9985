"""What compiled models need in order to run: threads, working memory, errors, and entries from Python and from C.

Most of it is written in the kernel language and compiled like a kernel. Only `python_entry` calls CPython.
"""
