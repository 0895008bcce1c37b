"""An eval in which a mock model has each sample run one command. With GATHER, none ends before that many have begun."""

import os

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash

COMMAND = "cat given.txt made.txt; ls | wc -l; touch own-$RANDOM"


def answer(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", " ".join(messages[-1].text.split()))
    else:
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": COMMAND})
    output.usage = ModelUsage()  # or it would fetch a tokenizer to count with
    return output


@solver
def gather():
    begun = []

    async def solve(state, generate):
        begun.append(state.sample_id)
        with open("begun", "a") as file:
            file.write(".")
        while len(begun) < int(os.environ.get("GATHER", "0")):
            await anyio.sleep(0.05)
        return state

    return solve


@task
def files(samples=20):
    dataset = [
        Sample(
            "Look.",
            target=f"given-{n} made 2",
            files={"given.txt": f"given-{n}\n"},
            setup="echo made >made.txt",
        )
        for n in range(samples)
    ]
    model = get_model("mockllm/model", custom_outputs=answer)
    return Task(dataset, solver=[gather(), use_tools(bash()), generate()], scorer=includes(), model=model)
