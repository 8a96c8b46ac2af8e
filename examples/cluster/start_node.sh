#!/usr/bin/env bash
# Runs one node of a plain Ray cluster with token authentication, until it is ended with Ctrl-C or SIGTERM.
# Ray is started again whenever it ends, as it does on a node that was cut off or has lost its head.
#
#   start_node.sh TOKEN_FILE              the head. Makes the token if the file is missing: copy it to the others
#   start_node.sh TOKEN_FILE HEAD:6379    any other node, which may start before the head
#
# Further arguments go to `ray start`. The token keeps strangers out, but traffic is not encrypted.
set -euo pipefail
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=${1:?give the file of the token} RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0 # by default 15, at which any other program disturbs timings
export RAY_raylet_start_wait_time_s=150 RAY_agent_register_timeout_ms=150000 # a busy machine needs more than Ray's own
shift

if [[ $# -gt 0 && $1 != -* ]]; then
  set -- --address "$@"
else
  [[ -s $RAY_AUTH_TOKEN_PATH ]] || (umask 077 && python3 -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")
  # Without this file, a head node asks cloud metadata addresses which cloud it is in.
  [[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
  set -- --head --port 6379 --include-dashboard false "$@"
fi

trap 'kill $! 2>/dev/null || true; wait; exit 0' INT TERM HUP
while true; do
  status=0
  ray start --block --include-log-monitor false "$@" &
  wait $! || status=$?
  ((status != 2 && status != 127)) || exit $status # a wrong argument, or no Ray
  echo "$(date '+%F %T') Ray ended with status $status. Starting it again in 5 s." >&2
  sleep 5 &
  wait $!
done
