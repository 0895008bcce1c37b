"""The program that runs inside a sandbox. Its source is sent over the stream, so it is never
installed there. It must run on Python 3.8 with the standard library alone, and start no thread:
it has to keep working at the pid limit.
"""
