"""What an end runs on: its versions, its device, and the transports that it lacks."""

import os
import platform
import re
from importlib import import_module
from pathlib import Path
from typing import TypedDict

import kvflow
from kvflow.cli.doctor.kernel import setting

OPTIONAL_TRANSPORTS = "rdma", "hixl"
_DRIVER = "/usr/local/Ascend/driver/version.info"
_UNKNOWN = "unknown"


class Survey(TypedDict):
    versions: dict[str, str]
    device: str
    device_name: str
    devices: int
    lacks: dict[str, str]  # Why, by transport.


async def survey(device: str) -> Survey:
    torch, torch_npu = import_module("torch"), import_module("torch_npu")
    name_of = getattr(torch.npu, "get_device_name", lambda _: _UNKNOWN)
    home = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    versions = {
        "kvflow": kvflow.__version__,
        "Linux": f"{platform.release()} {platform.machine()}",
        "CANN": _version_in(home / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"),
        "driver": _version_in(_DRIVER),
        "torch": str(torch.__version__),
        "torch_npu": str(getattr(torch_npu, "__version__", _UNKNOWN)),
        "Python": platform.python_version(),
    }
    return Survey(
        versions=versions,
        device=device,
        device_name=str(name_of(int(device.removeprefix("npu:")))),
        devices=torch.npu.device_count(),
        lacks=await lacking_transports(),
    )


async def lacking_transports() -> dict[str, str]:
    lacks = {}
    for name in OPTIONAL_TRANSPORTS:
        try:
            async with kvflow.Engine(transports=[name]):
                pass
        except (kvflow.DeviceError, kvflow.InvalidArgumentError) as error:
            lacks[name] = str(error).removeprefix(f"starting the {name} transport: ")
    return lacks


def _version_in(path: str | Path) -> str:
    found = re.search(r"^version=(\S+)", setting(path), re.I | re.M)
    return found[1] if found else _UNKNOWN
