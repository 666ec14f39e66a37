"""Orchestration: the Prefect flows, their stage task, the server and all use of DVC."""

import os

# Prefect reads these settings at import time, in this process and in every child process.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")

# GNOME writes a proxy URL as socks://, which httpx rejects even if no request uses the proxy.
for _name, _value in os.environ.items():
    if _name.lower().endswith("_proxy") and _value.startswith("socks://"):
        os.environ[_name] = _value.replace("socks", "socks5", 1)
