# The workers' preStop hook. It needs only Python's standard library, so it runs in any engine's image.
apiVersion: v1
kind: ConfigMap
metadata:
  name: corral-hooks
  namespace: corral
data:
  await_drain.py: |
    """Hold back SIGTERM until Corral has no request on this pod. Discovery begins the drain; this only looks on."""

    import json
    import os
    import sys
    import time
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import ProxyHandler, Request, build_opener

    # With no drain to be seen, as when Corral is down or only the container is restarted, waiting longer helps nobody.
    PATIENCE_SECS = float(os.environ.get("CORRAL_DRAIN_PATIENCE_SECS", 60))


    def statuses():
        headers = {"Authorization": "Bearer " + os.environ["CORRAL_VIEWER_KEY"].strip()}
        request = Request(os.environ["CORRAL_SERVER"] + "/workers", headers=headers)
        with build_opener(ProxyHandler({})).open(request, timeout=5) as response:
            workers = json.load(response)["workers"]
        return {w["status"] for w in workers if w["labels"].get("smg.ai/pod-uid") == os.environ["POD_UID"]}


    deadline, told = time.monotonic() + PATIENCE_SECS, None
    while True:
        try:
            left = statuses() - {"drained"}
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code in (401, 403):
                sys.exit("Corral refused CORRAL_VIEWER_KEY; give it a key with the role viewer")
            state = f"Corral cannot be asked: {error}"
        else:
            if not left:
                sys.exit()
            if "draining" in left:
                deadline = time.monotonic() + PATIENCE_SECS
            state = "This pod's workers are " + ", ".join(sorted(left))
        if time.monotonic() > deadline:
            sys.exit(f"No drain was seen for {PATIENCE_SECS:g} s. {state}")
        if state != told:
            print(told := state, flush=True)
        time.sleep(0.5)
