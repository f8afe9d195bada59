"""What deployments may start. Starting an engine is running code, so nothing is allowed until a flag says so."""

from dataclasses import dataclass

from corral.domain.deployment_specs import DeploymentSpec


@dataclass(frozen=True)
class DeploymentRights:
    local_engines: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()

    def refusal(self, spec: DeploymentSpec) -> tuple[str, str] | None:
        """The field at fault, and the problem."""
        if spec.kubernetes:
            if (namespace := spec.kubernetes.namespace) in self.namespaces:
                return None
            field, what, flag = "kubernetes.namespace", f"pods in {namespace}", f"--deployment-namespaces {namespace}"
            allowed = self.namespaces
        else:
            if spec.engine_kind in self.local_engines:
                return None
            what = f"the engine {spec.engine}" if spec.engine else "a command"
            field, flag = "engine" if spec.engine else "command", f"--local-engines {spec.engine_kind}"
            allowed = self.local_engines
        now = f". It now allows {', '.join(allowed)}" if allowed else ""
        return field, f"Corral may not start {what}. To allow it, start Corral with {flag}{now}"
