"""The keys of the API that tests/http_api/conftest.py serves."""

KEY, OTHER = "e2b_" + "a1" * 20, "e2b_" + "b2" * 20
