# Sourced by each run.sh. `prepare REQUIREMENT...` enters the project's folder and a virtual environment of its own.
set -euo pipefail

export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_MODE=disabled

prepare() {
  cd "$(dirname "$0")"
  local torch="torch==${TORCH:-2.13.0}" venv=${PROJECT_VENV:-$PWD/.venv}
  [ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
  PATH=$venv/bin:$PATH
  python -m pip install -q "$torch"
  python -m pip install -q "$torch" -e ../.. "$@"
  SCRATCH=$(mktemp -d)
  trap 'rm -rf "$SCRATCH"' EXIT
}
