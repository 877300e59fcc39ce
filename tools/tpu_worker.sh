#!/usr/bin/env bash
# Runs on each worker of a TPU VM, called by tpu.py. The checkout's archive is ~/vgmt.tar.
set -euo pipefail
mkdir -p ~/vgmt
cd ~/vgmt

is_running() { [ -e lock ] && ! flock --nonblock lock true; }

case "$1" in
install)
  is_running && exit 0
  rm -rf checkout && mkdir checkout && tar -xf ~/vgmt.tar -C checkout
  # The VM's system Python may be too old; uv installs the required version.
  python3 -m pip install --quiet --upgrade --target uv uv
  [ -d venv ] || uv/bin/uv venv --quiet --python "$(cat checkout/.python-version)" venv
  uv/bin/uv pip install --quiet --python venv -c checkout/requirements.txt -e "./checkout[tpu,gcs]"
  ;;
start)
  shift
  if is_running; then
    [ "$(cat arguments)" = "$*" ] && exit 0
    echo "Another experiment is running here: $(cat arguments)" >&2
    exit 2
  fi
  echo "$*" >arguments
  rm -f status
  cd checkout
  exec 9>../lock && flock 9 # the run inherits the lock, and holds it until its status is written
  setsid bash -c '../venv/bin/vgmt train "$@" & echo $! >../pid; wait $!; echo $? >../status' \
    vgmt "$@" </dev/null >../log 2>&1 &
  ;;
follow)
  flock --shared lock true &
  tail --lines=+1 --follow --pid=$! log
  ;;
status)
  if is_running; then echo running; elif [ -e status ]; then cat status; else echo lost; fi
  ;;
stop)
  if is_running; then
    kill "$(cat pid)" # the run saves a checkpoint before it exits
    flock --timeout 120 lock true || kill -KILL "$(cat pid)"
  fi
  ;;
esac
