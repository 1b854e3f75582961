"""A real Prometheus in the cluster, with the files of deploy/monitoring."""

import asyncio
import json
import re
import time

import aiohttp
import yaml

from .control_plane import START_TIMEOUT
from .paths import DEPLOY

FILES = DEPLOY / "monitoring"

_SELECTOR = re.compile(r"(?<![\w:.])([a-zA-Z_][\w:]*)(?![\w:]|\s*\()(\{[^}]*\})?")
_NO_SELECTORS = re.compile(r"\[[^]]*\]|\b(?:by|on) \([^)]*\)|\b(?:and|unless|sum|min)\b")


def rules():
    [group] = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    return group["rules"]


def panel_queries(namespace):
    """With Grafana's variables filled in."""
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [each.replace("$namespace", namespace).replace("$__rate_interval", "20s") for each in queries]


def selectors_in(query):
    """Each metric's name, with its labels' conditions."""
    return {name + labels for name, labels in _SELECTOR.findall(_NO_SELECTORS.sub("+", query))}


class Prometheus:
    @classmethod
    async def start(cls, cluster):
        config = yaml.safe_load((FILES / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "3s", "evaluation_interval": "3s"}
        config["rule_files"] = [str(FILES / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(
            cluster.api.kubeconfig
        )
        (path := cluster.api.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        pod = await cluster.add_pod(
            "monitoring", "prometheus", f"--config.file={path}", "--storage.tsdb.path=/tmp/data"
        )
        await cluster.until(lambda: "Server is ready" in pod.log.read_text())
        return cls(cluster.network.url(pod.host, 9090))

    def __init__(self, url):
        self._url, self._began = url, time.time()

    async def call(self, route, **parameters):
        async with aiohttp.request("GET", f"{self._url}/api/v1/{route}", params=parameters) as reply:
            assert reply.ok, await reply.text()
            return (await reply.json())["data"]

    async def history(self, query):
        """The series that the query has had since the start, less those that were never a number."""
        found = await self.call("query_range", query=query, start=self._began, end=time.time(), step=1)
        return [each for each in found["result"] if any(value != "NaN" for _, value in each["values"])]

    async def until(self, query):
        async with asyncio.timeout(START_TIMEOUT):
            while not (await self.call("query", query=query))["result"]:
                await asyncio.sleep(0.2)

    async def total(self, counter):
        """Over all pods, also those that have gone, up to their last scrapes."""
        found = await self.call("query", query=f"sum(max_over_time({counter}[1h]))")
        return sum(float(each["value"][1]) for each in found["result"])
