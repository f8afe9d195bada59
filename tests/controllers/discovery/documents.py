"""Pods as discovery reads them, with no cluster."""

import msgspec

from corral.controllers.discovery import pods
from corral.controllers.discovery.pods import PodDocument, Selection

SELECTORS = {"regular": {"role": "regular"}, "prefill": {"role": "prefill"}, "decode": {"decode": "yes"}}


def pod(name, annotations=None, *, labels=None, ip="127.0.0.1", ready=True, phase="Running", naming=None, **metadata):
    metadata |= {"uid": f"uid-{name}", "name": name, "namespace": "team"}
    metadata |= {"labels": labels or {"role": "regular"}, "annotations": annotations or {}}
    status = {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
    document = msgspec.convert({"metadata": metadata, "status": status}, PodDocument)
    return pods.read(document, Selection(SELECTORS, None, 8000, naming))
