#!/usr/bin/env bash
# Healthy means that a token is generated in time. A server whose engine hangs still lists its model.
exec python3 - "${URL:-http://127.0.0.1:${PORT:-8000}}" {{ engine.health_timeout_s }} <<'END'
import json, os, sys, urllib.request

url, deadline = sys.argv[1].rstrip("/").removesuffix("/v1"), float(sys.argv[2])
headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ.get("VLLM_API_KEY", "none")}


def ask(path, body=None):
    request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=deadline))


try:
    model = ask("/v1/models")["data"][0]["id"]
    ask("/v1/chat/completions", {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})["choices"][0]
except (OSError, ValueError, LookupError) as error:
    sys.exit(f"unhealthy: {error}")
print("healthy")
END
