"""A deployment's spec and its replicas, from a form's fields or from YAML."""

import shlex
from typing import Any

from corral.admin.ui.forms import Form
from corral.domain.decoding import convert
from corral.domain.deployment_specs import (
    Autoscaling,
    DeploymentSpec,
    Kubernetes,
    ReplicaCount,
    Replicas,
)
from corral.fleetfile import tree
from corral.fleetfile.deployments import read_deployment
from corral.fleetfile.fields import FieldReader
from corral.fleetfile.problems import InvalidFleet, Place, Problem, fatal

_LIMITS = Autoscaling.__struct_fields__


def read_fields(form: Form) -> DeploymentSpec | None:
    """None if the form has errors."""
    is_command = form["engine"] == "command"
    fields: dict[str, Any] = form.filled("model") | form.whole_numbers("gpus") | {"replicas": read_replicas(form)}
    fields |= {"command": _words(form, "command")} if is_command else {"engine": form["engine"]}
    fields["args"] = _words(form, "args")
    if is_command:
        form.require("command", "Give the program and its arguments.")
    else:
        form.require("model", "Give a Hugging Face name, or a path.")
    if pod := form.filled("namespace", "image"):
        form.require("namespace", "A pod needs a namespace.")
        form.require("image", "A pod needs an image.")
        with form.capture("namespace"):
            fields["kubernetes"] = convert(pod, Kubernetes)
    if form.is_valid:
        with form.capture():
            return convert(fields, DeploymentSpec)
    return None


def read_yaml(form: Form) -> DeploymentSpec | None:
    """As under a deployment's name in a fleet file. None if it has errors."""
    problems: list[Problem] = []
    with form.capture("spec"):
        documents = tree.Parser(problems).documents(tree.decode_text(form["spec"].encode(errors="replace")))
        if len(documents) != 1:
            raise fatal(documents[1][0], "a second document begins here") if documents else fatal(None, "Give a spec.")
        line, fields = documents[0]
        found = read_deployment(FieldReader(problems), "spec", fields, Place(line, "spec"))
        if problems or not found:
            raise InvalidFleet(problems)
        return found[0]
    return None


def read_replicas(form: Form, prefix: str = "") -> Replicas | None:
    """The fields' names begin with `prefix`. None if they have errors."""
    names = {name: prefix + name for name in _LIMITS}
    is_range = form[f"{prefix}scaling"] == "range"
    needed = names["max"] if is_range else f"{prefix}replicas"
    form.require(needed, "Give a number of replicas.")
    counts = form.whole_numbers(needed, names["min"]) if is_range else form.whole_numbers(needed)
    if needed not in counts or names["min"] in form.errors:
        return None
    with form.capture(needed, **names):
        if not is_range:
            count: int = convert(counts[needed], ReplicaCount)
            return count
        given = {name.removeprefix(prefix): one for name, one in (form.filled(*names.values()) | counts).items()}
        return convert(given, Autoscaling, from_text=True)
    return None


def replica_fields(replicas: Replicas, wanted: int, prefix: str = "") -> dict[str, object]:
    """The values that `read_replicas` reads. Those of the other kind of scaling are a starting point."""
    is_range = isinstance(replicas, Autoscaling)
    limits = replicas if isinstance(replicas, Autoscaling) else Autoscaling(max=max(replicas, 1))
    fields = {name: str(getattr(limits, name)).removesuffix(".0") for name in _LIMITS}
    fields |= {"scaling": "range" if is_range else "fixed", "replicas": str(wanted if is_range else replicas)}
    return {prefix + name: value for name, value in fields.items()}


def _words(form: Form, name: str) -> list[str]:
    try:
        # A command that is pasted from a terminal may go on after a backslash.
        return shlex.split(form[name].replace("\\\n", " "))
    except ValueError as error:
        form.errors[name] = f"It cannot be split into arguments: {str(error).lower()}"
        return []
