"""Inspect's own check of a provider. test_frameworks.py runs it, with the policy in POLICY."""

import os

import pytest_asyncio
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox_env():
    provider, policy = registry_find_sandboxenv("sandctl"), os.environ["POLICY"]
    await provider.task_init("check", policy)
    environments = await provider.sample_init("check", policy, {})
    yield environments["default"]
    await provider.sample_cleanup("check", policy, environments, False)
    await provider.task_cleanup("check", policy, True)
