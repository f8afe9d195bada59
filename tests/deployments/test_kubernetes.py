"""Replicas as pods, against a real API server with the example's rights. The test plays the kubelet."""

import textwrap

from tests.controllers.discovery.api_server import MANIFESTS, NAMESPACE, ApiServer
from tests.controllers.discovery.link import Link
from tests.support.corral import content
from tests.support.deployments import chatting, wait_deployment
from tests.support.http_engine import ANSWER
from tests.support.waiting import wait_for

PODS = "/api/v1/namespaces/llm/pods"
FLEET = textwrap.dedent("""
    deployments:
      Chat_1:
        engine: vllm
        model: test-model
        args: [--note, $(HOME)]
        gpus: 2
        rollout: {canary: {secs: 0}}
        kubernetes:
          namespace: llm
          image: vllm
          port: %d
          pod:
            terminationGracePeriodSeconds: 5
            securityContext: {runAsNonRoot: true}
            nodeSelector: {gpu: "8"}
            containers:
              - resources: {limits: {memory: 2Gi}}
                env: [{name: LEVEL, value: "1"}]
""")


class Kubelet:
    def __init__(self, api):
        self.api, self._seen = api, set()

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.api.call("GET", PODS)["items"]}

    def next_pod(self):
        (name,) = wait_for(lambda: self.pods().keys() - self._seen)
        self._seen.add(name)
        return name

    def set_status(self, name, **status):
        self.api.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    def run(self, name):
        self.set_status(name, phase="Running", podIP="127.0.0.1")

    def set_state(self, name, phase, **state):
        self.set_status(name, phase=phase, containerStatuses=[{"name": "engine", "state": state}])

    def add_copy(self, of, name):
        pod = self.pods()[of]
        self._seen.add(name)
        self.api.call(
            "POST", PODS, {"metadata": {"name": name, "labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}
        )


def test_pods_are_made_replaced_and_deleted(tmp_path, cleanup, monkeypatch, start_corral, http_engine):
    api = ApiServer(tmp_path, cleanup)
    for namespace in (NAMESPACE, "llm"):
        api.add_namespace(namespace)
    api.create(MANIFESTS["ServiceAccount", "corral"])
    kubelet, link, (first, second) = Kubelet(api), Link(api.port), (http_engine(), http_engine())
    cleanup.callback(link.close)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("KUBECONFIG", str(api.write_kubeconfig("corral", link.port)))
    corral = start_corral("--deployment-namespaces", "llm")

    def reason_has(words):
        return wait_deployment(corral, "Chat_1", lambda info: words in (info["reason"] or ""))

    applied = corral.apply(FLEET % first.port)
    reason_has("Let Corral's account list, create and delete pods in llm")
    for kind in ("Role", "RoleBinding"):
        api.create(MANIFESTS[kind, "corral-deployments"])
    pod = kubelet.next_pod()
    spec = kubelet.pods()[pod]["spec"]
    (container,) = spec["containers"]
    assert container["command"] + container["args"] == [
        *("vllm", "serve", "test-model", "--host", "0.0.0.0", "--port", str(first.port), "--note", "$$(HOME)")
    ]
    assert container["resources"]["limits"] == {"memory": "2Gi", "nvidia.com/gpu": "2"}
    assert (spec["terminationGracePeriodSeconds"], spec["nodeSelector"], spec["restartPolicy"]) == (
        5,
        {"gpu": "8"},
        "Never",
    )
    kubelet.add_copy(pod, "somebody-elses")
    kubelet.set_status(
        pod, conditions=[{"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}]
    )
    reason_has("Insufficient nvidia.com/gpu")
    kubelet.run(pod)
    corral.finish(applied)

    with chatting(corral, pause_secs=0.1) as answers:
        # An outage takes nothing out, and makes no second pod.
        link.cut()
        reason_has("Check the API server")
        link.mend()
        wait_deployment(corral, "Chat_1", reason=None, ready=1)
        assert kubelet.pods().keys() == {pod, "somebody-elses"}

        typo = corral.apply((FLEET % second.port).replace("nodeSelector", "nodeSelecter"))
        assert 'unknown field "spec.nodeSelecter"' in corral.finish(typo, "failed")["error"]
        unknown_image = corral.apply(FLEET % second.port)
        kubelet.set_state(kubelet.next_pod(), "Pending", waiting={"reason": "ImagePullBackOff", "message": "not found"})
        assert "ImagePullBackOff: not found" in corral.finish(unknown_image, "failed")["error"]

        applied = corral.apply(FLEET % second.port)
        kubelet.run(pod := kubelet.next_pod())
        corral.finish(applied)
        assert kubelet.pods().keys() == {pod, "somebody-elses"}

        # Its replacement gets the same address.
        kubelet.set_state(
            pod, "Failed", terminated={"exitCode": 137, "reason": "OOMKilled", "message": "loading\nKilled"}
        )
        pod = kubelet.next_pod()
        reason_has("exited with status 137 (OOMKilled). Its log ends:\nloading\nKilled")
        kubelet.run(pod)
        wait_deployment(corral, "Chat_1", status="ready")
        answers.wait_for_more(ANSWER)
    assert answers.keys() == {ANSWER}

    api.call("DELETE", f"{PODS}/{pod}")
    kubelet.run(kubelet.next_pod())
    assert content(corral.chat("Chat_1")) == ANSWER
    corral.finish(corral.accept("DELETE", "/deployments/Chat_1"))
    assert kubelet.pods().keys() == {"somebody-elses"}
