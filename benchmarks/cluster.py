"""A command in a Pod, beside `kubectl exec`. It needs KUBECONFIG, and the base image on the cluster's nodes."""

import os
import subprocess

from bench import IMAGE, Results, instance, median_ms
from sandctl import SandboxManager

ECHO = ["echo", "hello"]


def measure(results: Results) -> None:
    if not os.environ.get("KUBECONFIG"):
        print("cluster: not run, since KUBECONFIG names none")
        return
    kubectl = os.environ.get("KUBECTL", "kubectl")
    controller = {"backend": "kubernetes", "kubernetes": {"allowUnenforcedNetworkPolicy": True}}
    with instance() as one:
        one.write({"controller": controller}, docker={"image": os.environ.get("CLUSTER_IMAGE", IMAGE)})
        with SandboxManager(one.path) as manager:
            box = manager.get_or_create()
            find = [kubectl, "get", "pods", "--output", "name", "--selector", f"sandctl.container={box.name}"]
            by_kubectl = [kubectl, "exec", subprocess.check_output(find, text=True).strip(), "--", *ECHO]

            def ours() -> None:
                assert box.exec(ECHO).stdout == "hello\n"

            def theirs() -> None:
                assert subprocess.check_output(by_kubectl) == b"hello\n"

            results.add(
                "A trivial command in a Pod",
                median_ms(ours, 500),
                "ms",
                "kubectl exec",
                median_ms(theirs, 40),
            )
