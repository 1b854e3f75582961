"""A pod's container as a process under bubblewrap. This machine's files stand in for its image."""

import base64
import os
import re
import sys
from pathlib import Path

from .control_plane import Refused
from .paths import MODEL, PROGRAMS, ROOT

_SYSTEM_PATH = f"{PROGRAMS}:/usr/bin:/bin"
_PATHS = {
    "kvflow": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
    "kvflow-vllm": f"{ROOT}/.venv-vllm/bin:{_SYSTEM_PATH}",
}
_IMAGE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", sys.base_prefix, sys.prefix, ROOT]
# Anything else would be ignored here, and so go untested.
_KNOWN = {
    *("name", "image", "imagePullPolicy", "command", "args", "env", "envFrom", "ports", "volumeMounts"),
    *("startupProbe", "readinessProbe", "livenessProbe", "securityContext", "resources"),
    *("terminationMessagePath", "terminationMessagePolicy"),
}


async def command_of(pod, api):
    """Its command line, with bubblewrap's in front, and all of its environment."""
    spec, container = pod.spec, pod.container
    assert container.keys() <= _KNOWN and "initContainers" not in spec
    assert spec["shareProcessNamespace"] and not spec["enableServiceLinks"]
    variables = await _variables(pod, api)
    user = spec["securityContext"]
    words = [
        *(
            PROGRAMS / "bwrap",
            "--die-with-parent",
            "--unshare-pid",
            "--unshare-ipc",
            "--unshare-uts",
            "--hostname",
            pod.name,
        ),
        *("--unshare-user", "--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--cap-drop", "ALL"),
        *("--proc", "/proc", "--dev", "/dev", "--chdir", "/", "--ro-bind", MODEL, "/model"),
    ]
    mounts = [("--ro-bind-try", path, path) for path in _IMAGE]
    for mount in container.get("volumeMounts", ()):
        source = _volume(pod, mount["name"])
        mounts.append(("--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]))
    # Outer folders come first, or a pod's /tmp would hide a checkout that lies there.
    for mount in sorted(mounts, key=lambda mount: Path(mount[-1])):
        words += mount
    if container["securityContext"]["readOnlyRootFilesystem"]:
        words += ["--remount-ro", "/"]
    words += [_expanded(word, variables) for word in container["command"] + container.get("args", [])]
    return list(map(str, words)), {"PATH": _PATHS.get(container["image"], _SYSTEM_PATH)} | variables


def server_pid(bubblewrap):
    """Its child is pid 1 of the pod, like Kubernetes' pause process. That one's first is the server."""
    pid = bubblewrap.pid
    for _ in range(2):
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    return pid


async def read_secret(api, namespace, name):
    secret = await api.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


async def write_secrets(pod, api):
    """Bring its mounted Secrets up to date. Each file changes in one step."""
    for volume in pod.spec.get("volumes", ()):
        if "secret" in volume:
            (folder := pod.folder / volume["name"]).mkdir(exist_ok=True)
            for key, value in (await read_secret(api, pod.namespace, volume["secret"]["secretName"])).items():
                (new := folder / "..new").write_text(value)
                new.chmod(volume["secret"]["defaultMode"])
                os.replace(new, folder / key)


def _expanded(text, variables):
    """Kubernetes leaves the name of an unknown variable as it is. Here that is an error."""
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)


async def _variables(pod, api):
    async def config_map(name):
        return (await api.call("GET", f"/api/v1/namespaces/{pod.namespace}/configmaps/{name}"))["data"]

    variables = {}
    for source in pod.container.get("envFrom", ()):
        variables |= await config_map(source["configMapRef"]["name"])
    for variable in pod.container.get("env", ()):
        name = variable["name"]
        match variable.get("valueFrom"):
            case None:
                variables[name] = _expanded(variable["value"], variables)
            case {"fieldRef": {"fieldPath": path}}:
                variables[name] = {"status.podIP": str(pod.host), "metadata.name": pod.name}[path]
            case {"configMapKeyRef": reference}:
                variables[name] = (await config_map(reference["name"]))[reference["key"]]
            case {"secretKeyRef": reference}:
                try:
                    variables[name] = (await read_secret(api, pod.namespace, reference["name"]))[
                        reference["key"]
                    ]
                except Refused:
                    if not reference.get("optional"):
                        raise
            case unknown:
                raise NotImplementedError(unknown)
    return variables


def _volume(pod, name):
    [volume] = [each for each in pod.spec["volumes"] if each["name"] == name]
    match volume:
        case {"persistentVolumeClaim": {"claimName": claim}}:
            folder = pod.folder.parent / "claims" / claim
            (folder / "lost+found").mkdir(parents=True, exist_ok=True)
            return folder
        case {"emptyDir": _} | {"secret": _}:
            (folder := pod.folder / name).mkdir(exist_ok=True)
            return folder
    raise NotImplementedError(volume)
