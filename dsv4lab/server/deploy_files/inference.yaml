# The engine's service in compose.yaml. deploy.py fills in each null from the profile.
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
