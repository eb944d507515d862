# The engine's service in compose.yaml. __init__.py fills in each null.
image: null
entrypoint: [/bin/sh, /opt/dsv4lab/entrypoint.sh]
command: null
environment: null
ports: null
volumes: null
devices: [/dev/kfd, /dev/dri]
ipc: host
init: true
cap_add: [SYS_PTRACE, IPC_LOCK]
security_opt: [seccomp=unconfined]
ulimits: {memlock: -1}
healthcheck:
  test:
    - CMD
    - python3
    - -c
    # 8001 is READY_PORT of caddy.py.
    - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8001/')
  interval: 10s
  start_period: null
stop_grace_period: null
