"""The original's settings, as objects and as files. Most of them tune parts that kvflow does not have."""

import builtins
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..._util.switches import is_on
from ..._util.text import unquoted
from ...blocking.shared_disk import SharedDisk
from ...errors import InvalidArgumentError
from .._absent import refuse
from .._disks import disk_at
from .._failures import log
from .._objects import not_followed

Text = builtins.str  # The configurations have a method named `str`.


@dataclass(slots=True)
class _Config:
    meta_service_url: Text = "tcp://127.0.0.1:5000"
    config_store_url: Text = "tcp://127.0.0.1:6000"
    log_level: Text = "info"
    tls_enable: bool = False
    tls_ca_path: Text = ""
    tls_ca_crl_path: Text = ""
    tls_cert_path: Text = ""
    tls_key_path: Text = ""
    tls_key_pass_path: Text = ""
    tls_package_path: Text = ""
    tls_decrypter_path: Text = ""
    config_store_tls_enable: bool = False
    config_store_tls_ca_path: Text = ""
    config_store_tls_ca_crl_path: Text = ""
    config_store_tls_cert_path: Text = ""
    config_store_tls_key_path: Text = ""
    config_store_tls_key_pass_path: Text = ""
    config_store_tls_package_path: Text = ""
    config_store_tls_decrypter_path: Text = ""

    def str(self) -> Text:
        return repr(self)


@dataclass(slots=True)
class LocalConfig(_Config):
    protocol: Text = "host_rdma"
    hcom_url: Text = "tcp://127.0.0.1:7000"
    dram_size: Text = "1GB"
    hbm_size: Text = "0"
    client_timeout_seconds: int = 60
    max_dram_size: Text = "1TB"
    max_hbm_size: Text = "0"
    world_size: int = 256
    backend_id: Text = ""
    tag: Text = ""
    tag_op_info: Text = ""
    client_retry_milliseconds: int = 0
    read_thread_pool_size: int = 32
    write_thread_pool_size: int = 4
    aggregate_io: bool = True
    aggregate_num: int = 122
    hcom_tls_enable: bool = False
    hcom_tls_ca_path: Text = ""
    hcom_tls_ca_crl_path: Text = ""
    hcom_tls_cert_path: Text = ""
    hcom_tls_key_path: Text = ""
    hcom_tls_key_pass_path: Text = ""
    hcom_tls_decrypter_path: Text = ""


@dataclass(slots=True)
class MetaConfig(_Config):
    metrics_url: Text = "http://127.0.0.1:8000"
    ha_enable: bool = False
    lease_ttl_ms: int = 10000
    evict_threshold_high: int = 90
    evict_threshold_low: int = 80
    defrag_evict_threshold: int = 70
    evict_check_interval_seconds: int = 5
    evict_yield_duration_us: int = 100
    evict_yield_interval: int = 0
    lru_shard_count: int = 16
    lru_type: int = 1
    log_output_target: Text = "file"
    log_path: Text = "/var/log/memcache_hybrid"
    log_rotation_file_count: int = 50
    log_rotation_file_size: int = 20
    kv_events_enable: bool = False
    kv_events_block_size: int = 0
    kv_events_endpoint: Text = ""
    kv_events_hash_as_int: bool = True
    kv_events_model_name: Text = ""
    kv_events_queue_capacity: int = 65536
    kv_events_tenant_id: Text = "default"
    kv_events_transport_type: int = 0
    zmq_enable_curve: bool = False
    zmq_public_key: Text = ""
    zmq_private_key: Text = field(default="", repr=False)


@dataclass(slots=True)
class LocalFile(LocalConfig):
    """Only a file has the SSD settings."""

    storage_enabled: Text = ""
    disk_path: Text = ""
    device_count: int = 0
    force_new_disk: Text = ""


C = TypeVar("C", bound=_Config)

_PREFIX = "ock.mmc."
# Only after a space, since a password in a URL may hold the sign.
_COMMENT = re.compile(r"\s#.*")
# The lines of a file that decide anything here, and their fields.
_FIELDS = {
    "ock.mmc.meta_service_url": "meta_service_url",
    "ock.mmc.local_service.protocol": "protocol",
    "ock.mmc.local_service.hcom_url": "hcom_url",
    "ock.mmc.local_service.dram.size": "dram_size",
    "ock.mmc.local_service.hbm.size": "hbm_size",
    "ock.mmc.client.timeout.seconds": "client_timeout_seconds",
    "ock.mmc.local_service.storage.enabled": "storage_enabled",
    "ubsio.disk.path": "disk_path",
    "ubsio.standalone.device_count": "device_count",
    "ubsio.standalone.force_new_disk": "force_new_disk",
}
_NO_TLS = "it takes no certificates; TCP between hosts is encrypted with keys from KVFLOW_SECRET"
# What cannot be switched on: by line, its field and the reason.
_REFUSED = {
    "tls.enable": ("tls_enable", _NO_TLS),
    "config_store.tls.enable": ("config_store_tls_enable", _NO_TLS),
    "local_service.hcom.tls.enable": ("hcom_tls_enable", _NO_TLS),
    "meta.ha.enable": ("ha_enable", "give the members an etcd:// URL as meta_service_url instead"),
    "kv_events.enable": ("kv_events_enable", "the meta service does not see keys"),
}


def refuse_unsupported(config: LocalConfig | MetaConfig) -> None:
    for name, why in _REFUSED.values():
        if is_on(getattr(config, name, None), name):
            refuse(name, why)


def from_file(kind: type[C], variable: str) -> C | None:
    """Read the file that the environment variable names, if it names one."""
    if not (path := unquoted(os.environ.get(variable, ""))):
        return None
    config, lines = kind(), _read(path, variable)
    for line, (_, why) in _REFUSED.items():
        if is_on(lines.get(_PREFIX + line), f"{path}: {_PREFIX}{line}"):
            refuse(_PREFIX + line, why)
    for line, name in _FIELDS.items():
        if hasattr(config, name) and (text := lines.get(line)) is not None:
            try:
                setattr(config, name, type(getattr(config, name))(text))
            except ValueError:
                raise InvalidArgumentError(f"{path}: {line} must be a number, not {text!r}") from None
    return config


def disk_of(config: LocalConfig) -> SharedDisk | None:
    switch = "ock.mmc.local_service.storage.enabled"
    if not (isinstance(config, LocalFile) and is_on(config.storage_enabled, switch)):
        return None
    ubsio = from_file(LocalFile, "UBSIO_CONFIG_PATH") or config
    if is_on(ubsio.force_new_disk, "ubsio.standalone.force_new_disk"):
        not_followed("force_new_disk", "values outlive a restart; to start afresh, empty the folder")
    paths = [path.strip() for path in ubsio.disk_path.split(":")]
    return disk_at(paths, "ubsio.disk.path", nodes=max(ubsio.device_count, 1))


def _read(path: str, variable: str) -> Mapping[str, str]:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidArgumentError(f"{variable} names a file that cannot be read: {error}") from None
    found = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith(("#", ";")):
            name, equals, value = line.partition("=")
            if equals:
                found[name.strip()] = unquoted(_COMMENT.sub("", value))
            else:  # The original skips it too.
                log.warning("%s, line %d is skipped: expected 'name = value'", path, number)
    return found
