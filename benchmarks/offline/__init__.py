"""A kit that runs the checks and benchmarks on a GPU host without a network. See `pack --help` and `run --help`.

`run` starts in the host's own Python, before anything is unpacked. Every module that it imports must therefore run on
Python 3.12 with the standard library alone.
"""
