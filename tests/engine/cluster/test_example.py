"""examples/kubernetes, with only its images' names changed."""

import pytest

from sandctl.engine.capture import capture
from sandctl.engine.docker.adapter import DockerEngine
from sandctl.engine.kubernetes import manifests
from sandctl.reconcile.recipes import build_recipe
from support import cluster
from support.http_api import KEY
from support.world import until

CALL = """
import json, sys, urllib.request as http
def call(path, body=None):
    headers = {"X-API-Key": sys.argv[2], "Content-Type": "application/json"}
    return http.urlopen(http.Request(f"http://{sys.argv[1]}/v1/sandboxes{path}", body, headers)).read().decode()
print(call(f"/{json.loads(call('', b'{}'))['id']}/files?path=file"))
"""


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_controller_in_the_cluster_follows_its_config_map_and_outlives_its_pod(
    world, own_cluster, real, monkeypatch
):
    build_recipe(DockerEngine(real.address), world.log, "controller", image := real.fresh_tag())
    namespace, (policy,) = world.outside, cluster.example("policy.yaml")
    text = policy["data"]["sandctl.yaml"].replace("registry.example.org/sandctl/base:1", namespace.base)
    text = text.replace("{storage: 5g}", "{storage: 5g, allowUnenforcedNetworkPolicy: true}")
    volume, deployment, service = cluster.example("controller.yaml")
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = cluster.load(real, image)
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "sandctl"},
        "stringData": {"chat-key": KEY},
    }
    for part in (policy | {"data": {"sandctl.yaml": text}}, secret, volume, deployment, service):
        namespace.make(part)

    def serving():
        found = [c for c in world.engine.containers({"sandctl.name": "team"}) if c.phase == "current"]
        return {c.labels["sandctl.key"]: c.id for c in found}

    def controller():
        ready = (
            pod
            for pod in namespace.admin.all("pods", "app=sandctl")
            if any(s["ready"] for s in pod["status"].get("containerStatuses", ()))
        )
        return next((pod["metadata"]["name"] for pod in ready), None)

    def run(*arguments, program="sandctl"):
        pod = until(controller)
        with monkeypatch.context() as patched:
            patched.setattr(manifests, "CONTAINER", "controller")
            result = capture(world.engine, pod, [program, *arguments], 120)
        assert result.exit_code == 0, result.output
        return result.output.strip()

    first = until(serving, 120)
    run("exec", "--", "sh", "-c", "echo kept >file")
    text = text.replace("memory: 1g", "memory: 512m") + "    - {id: review}\n"
    namespace.admin.call("PATCH", "configmaps/sandctl", {"data": {"sandctl.yaml": text}})
    until(lambda: len(now := serving()) == 2 and now["agent:work"] != first["agent:work"], 120)
    ids = serving()
    assert world.engine.inspect(ids["agent:work"]).limits.memory == 2**29
    namespace.kill(until(controller))
    assert (run("exec", "cat", "file"), serving()) == ("kept", ids)
    # The tests' cluster has no proxy for Services' own addresses, so the call goes where one would send it.
    [endpoints] = until(lambda: namespace.admin.call("GET", "endpoints/sandctl").get("subsets"))
    address = f"{endpoints['addresses'][0]['ip']}:{endpoints['ports'][0]['port']}"
    assert run("-c", CALL, address, KEY, program="python3") == "kept"
    assert run("--version").startswith("sandctl ")
