#!/usr/bin/env bash
# Opens JupyterLab on the notebooks. The arguments are those of `jupyter lab`.
source "$(dirname "$0")/setup.sh"
cd "$ROOT"
as_root=()
[ "$(id -u)" != 0 ] || as_root=(--allow-root)
PATH=$BIN:$PATH JUPYTER_PREFER_ENV_PATH=1 exec "$BIN/jupyter-lab" ${as_root[@]+"${as_root[@]}"} \
  --FileContentsManager.preferred_dir="$ROOT/notebooks" \
  --LabApp.news_url=None \
  --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate \
  --LabApp.extension_manager=readonly "$@"
