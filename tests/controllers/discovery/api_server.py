"""A real kube-apiserver with its etcd, on loopback. With no kubelet and no controllers, tests play their parts."""

import json
import secrets
from contextlib import suppress

import requests
import trustme
import yaml

from tests.support.ports import HeldPort
from tests.support.processes import ROOT, Process
from tests.support.programs import require_program
from tests.support.waiting import wait_for

NAMESPACE = "corral"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
MANIFESTS = {
    (document["kind"], document["metadata"]["name"]): document
    for path in sorted((ROOT / "deploy" / "kubernetes").rglob("*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
}

_INSTALL = "install kubernetes-server and etcd from conda-forge, into .tools"


def path_of(document):
    namespace = document["metadata"].get("namespace", NAMESPACE)
    group = "api" if document["apiVersion"] == "v1" else "apis"
    return f"/{group}/{document['apiVersion']}/namespaces/{namespace}/{document['kind'].lower()}s"


class ApiServer:
    def __init__(self, folder, cleanup):
        tools = [str(ROOT / ".tools" / "bin")]
        etcd, api_server = (require_program(name, _INSTALL, also_in=tools) for name in ("etcd", "kube-apiserver"))
        ports = [HeldPort() for _ in range(3)]
        for port in ports:
            cleanup.callback(port.close)
        self.port = ports[0].port
        self.url, (store, peer) = f"https://{ports[0].authority}", (f"http://{port.authority}" for port in ports[1:])

        self._store = store
        authority, admin_token = trustme.CA(), secrets.token_hex()
        self._folder, self._ca = folder, str(folder / "ca.pem")
        authority.cert_pem.write_to_path(self._ca)
        authority.private_key_pem.write_to_path(folder / "accounts.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "tokens.csv").write_text(f"{admin_token},admin,admin,system:masters\n")
        self._session = cleanup.enter_context(requests.Session())
        self._session.trust_env, self._session.verify = False, self._ca
        self._session.headers["Authorization"] = f"Bearer {admin_token}"

        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "unsafe-no-fsync": "true",
        }
        api_flags = {
            "etcd-servers": store,
            "watch-cache-sizes": "pods#0",  # or it would keep the history that `forget_history` takes from etcd
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "permit-port-sharing": "true",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "tls-cert-file": folder / "server.pem",
            "tls-private-key-file": folder / "server.pem",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": folder / "accounts.pem",
            "service-account-signing-key-file": folder / "accounts.pem",
        }
        for program, flags in ((etcd, etcd_flags), (api_server, api_flags)):
            self._process = Process([program, *(f"--{name}={value}" for name, value in flags.items())])
            cleanup.callback(self._process.kill)
        wait_for(self._is_ready, lambda: f"the API server:\n{self._process.output}", timeout=120)

    def call(self, method, path, body=None, **query):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"data": body and json.dumps(body), "headers": {"Content-Type": kind}, "params": query}
        response = self._session.request(method, self.url + path, timeout=60, **options)
        assert response.ok, response.text
        # Among them are deprecations, and breaches of the namespace's security standard.
        assert "Warning" not in response.headers, response.headers["Warning"]
        return response.json()

    def create(self, document):
        return self.call("POST", path_of(document), document, fieldValidation="Strict")

    def add_namespace(self, name):
        """With the strictest of the pod security standards."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}})

    def write_kubeconfig(self, account, port):
        """For a service account, and the port at which it is to reach this server."""
        token = self.call("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token", {"spec": {}})
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": self._ca}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token["status"]["token"]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / f"{account}-{port}.yaml"
        path.write_text(yaml.safe_dump(config))
        return path

    def may(self, account, verb, namespace=NAMESPACE):
        """Whether the service account has that right over pods. Changes of rights take a moment to hold."""
        access = {"namespace": namespace, "resource": "pods", "verb": verb}
        spec = {"user": f"system:serviceaccount:{NAMESPACE}:{account}", "resourceAttributes": access}
        return self.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
            "allowed"
        ]

    def add_pod(self, name, *engines, ready=True, labels=None, annotations=None):
        """One of the example's worker pods, whose ports are those of the engines. Gives its UID."""
        template = MANIFESTS["Deployment", "corral-worker"]["spec"]["template"]
        metadata = {
            "name": name,
            "labels": template["metadata"]["labels"] | (labels or {}),
            "annotations": {"smg.ai/worker-ports": ", ".join(str(e.port) for e in engines)} | (annotations or {}),
        }
        # Only a pod that is on a node terminates gracefully.
        spec = template["spec"] | {"nodeName": "node"}
        pod = self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        self.set_ready(name, ready)
        return pod["metadata"]["uid"]

    def set_ready(self, name, ready):
        status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": str(ready)}]}
        self.call("PATCH", f"{PODS}/{name}/status", {"status": status})

    def edit_pod(self, name, **metadata):
        self.call("PATCH", f"{PODS}/{name}", {"metadata": metadata})

    def delete_pod(self, name, *, at_once=True):
        self.call("DELETE", f"{PODS}/{name}", gracePeriodSeconds=0 if at_once else None)

    def forget_history(self):
        revision = self.call("GET", PODS)["metadata"]["resourceVersion"]
        compaction = {"json": {"revision": revision, "physical": True}, "headers": {"Authorization": None}}
        self._session.post(f"{self._store}/v3/kv/compaction", timeout=60, **compaction).raise_for_status()

    def _is_ready(self):
        assert self._process.is_running, self._process.output
        with suppress(requests.ConnectionError):
            return self._session.get(f"{self.url}/readyz", timeout=60).ok
        return False
