"""Real servers on loopback sockets: in a thread, or as the command itself."""

import gc
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from rewardserve.api.app import create_app
from rewardserve.api.server import in_thread
from rewardserve.config import Config
from rewardserve.processes.serve import load_here


class Client(httpx.Client):
    def __init__(self, url, host=None):
        super().__init__(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))
        self.url, self.host = url, host

    @property
    def engine(self):
        [engine] = self.host.engines.values()
        return engine

    def ask(self, route="/score", **body):
        reply = self.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def scores(self, **body):
        return self.ask(**body)["scores"]

    def refusal(self, status, route="/score", **body):
        reply = self.post(route, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]

    def rendered(self, **body):
        return self.ask("/render", **body)["items"][0]

    def models(self):
        return {model["name"]: model for model in self.get("/models").json()["models"]}


def configure(rewards, **server):
    rewards = rewards if isinstance(rewards, dict) else {"only": rewards}
    tables = {name: reward if isinstance(reward, dict) else {"path": str(reward)} for name, reward in rewards.items()}
    # A small cache, since a server on a CPU writes to all of it as it starts.
    return Config(rewards=tables, server={"port": 0, "device": "cpu", "cache_mb": 16} | server)


def serving(rewards, **server):
    return serving_config(configure(rewards, **server))


@contextmanager
def serving_config(config):
    service, coordinator = load_here(config)
    app = create_app(service, config.server)
    with in_thread(app, config.server, service.traffic) as url, Client(url, coordinator._engines) as client:
        client.traffic = service.traffic
        yield client
    if client.host:
        client.host.engines.clear()  # FastAPI keeps every route that it has seen, and so would keep the models.
    gc.collect()


@contextmanager
def serve_command(*arguments, env=None, within=()):
    command = [sys.executable, "-m", "rewardserve", "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(
        [*within, *command], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    ) as process:
        try:
            log = ""
            while not (found := re.search(r"listening on ([^\"]+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            with Client(found[1]) as client:
                client.start_log = log
                yield client, process
        finally:
            process.kill()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"rewardserve_{name}")
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())
