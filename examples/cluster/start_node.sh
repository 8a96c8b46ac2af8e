#!/usr/bin/env bash
# Runs one node of a plain Ray cluster with token authentication, until it is ended with Ctrl-C or SIGTERM.
#
#   start_node.sh TOKEN_FILE              the head. Makes the token if the file is missing: copy it to the others
#   start_node.sh TOKEN_FILE HEAD:6379    any other node
#
# Further arguments go to `ray start`. The token keeps strangers out, but traffic is not encrypted.
set -euo pipefail
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$1 RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0 # by default 15, at which any other program disturbs timings
shift

if [[ $# -gt 0 && $1 != -* ]]; then
  exec ray start --block --address "$@"
fi
[[ -s $RAY_AUTH_TOKEN_PATH ]] || (umask 077 && python3 -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")
# Without this file, a head node asks cloud metadata addresses which cloud it is in.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
exec ray start --block --head --port 6379 --include-dashboard false "$@"
