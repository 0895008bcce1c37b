"""The code that touches the files. It runs on the host if this user can reach them, and otherwise in a container.

It must therefore use only the standard library of Python 3.8.
"""
