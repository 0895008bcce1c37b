"""What touches the files. It runs here where this user can reach them, and otherwise in a container.

So it needs only the standard library of Python 3.8.
"""
