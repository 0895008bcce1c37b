"""LangChain's own suite for a sandbox, on sandctl and on deepagents' local backend. test_frameworks.py runs it."""

import os

import pytest
from deepagents.backends import LocalShellBackend
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandctl import SandboxManager
from sandctl.integrations.deepagents import SandctlBackend


class TestSandctl(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with SandboxManager(os.environ["POLICY"], watch=False) as manager:
            yield SandctlBackend(manager.get_or_create())


class TestLocal(SandboxIntegrationTests):
    @property
    def sandbox_root_dir(self):
        return os.path.join(os.getcwd(), "local")

    @pytest.fixture(scope="class")
    def sandbox(self):
        return LocalShellBackend(os.getcwd(), virtual_mode=False, inherit_env=True)
