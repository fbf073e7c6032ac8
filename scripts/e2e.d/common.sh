# shellcheck shell=bash
# What the parts of scripts/e2e share. They find examples/echo on the PATH, as xprt-echo.
set -euo pipefail
work=$(mktemp -d) server='' url='' before=''
mode=() # flags for both programs: none for a stream, or -rpc
trap '[[ -z $server ]] || kill "$server" 2>/dev/null; rm -rf "$work"' EXIT

fail() {
  echo "e2e: $*" >&2
  exit 1
}

# pause SECONDS sleeps without starting a process, which is slow in the guest.
mkfifo "$work/silence"
pause() { read -rt "$1" <>"$work/silence" || true; }

# await WHAT COMMAND... waits for COMMAND to succeed.
await() {
  local limit=$((SECONDS + 60))
  until "${@:2}"; do
    ((SECONDS < limit)) || fail "waited in vain until $1"
    sleep 0.1
  done
}

# start_server ADDRESS sets server and url.
start_server() {
  : >"$work/server.out"
  xprt-echo server "${mode[@]}" -addr "$1" >"$work/server.out" &
  server=$!
  await 'the server listens' grep -q '^listening on ' "$work/server.out"
  url=$(cut -d' ' -f3 "$work/server.out")
}

stop_server() {
  kill -TERM "$server"
  wait "$server" || fail "the server did not stop cleanly"
  server=''
}

descriptors() {
  local all=("/proc/$server/fd"/*)
  echo "${#all[@]} descriptors"
}

# same COMMAND TEXT succeeds if COMMAND prints TEXT.
same() { [[ $("$1") == "$2" ]]; }

# baseline COMMAND sets before to what COMMAND prints for an idle server. A listener sets a device
# up for its first Conn and keeps that much until it is closed, so one empty Conn goes first.
baseline() {
  xprt-echo client "${mode[@]}" -addr "$url" </dev/null 2>"$work/report" || fail "the client failed: $(cat "$work/report")"
  await 'the server is idle' steady "$1"
}

steady() { before=$("$1") && sleep 1 && same "$1" "$before"; }

# transfer FILE PROVIDER FAILURES INTERVAL echoes FILE with a link failure every INTERVAL. It feeds
# the file in pieces, with pauses, so that a fast machine too meets that many failures on the way.
transfer() {
  local file=$1 provider=$2 failures=$3 interval=$4 began=$SECONDS size piece got want report
  size=$(stat -c %s "$file")
  piece=$((size / failures / 4096 + 1))
  want=$(sha256sum <"$file")
  got=$(
    for ((i = 0; i < failures; i++)); do
      dd bs=4096 count=$piece 2>/dev/null
      pause "$interval"
      pause "$interval"
    done <"$file" | xprt-echo client "${mode[@]}" -addr "$url" -break-every "${interval}s" 2>"$work/report" | sha256sum
  ) || fail "the client failed: $(cat "$work/report")"
  report=$(<"$work/report")
  [[ $got == "$want" ]] || fail "the SHA-256 is $got, and should be $want"
  [[ $report =~ ^provider\ $provider,\ $size\ bytes\ echoed,\ ([0-9]+)\ reconnects$ ]] || fail "unexpected report: $report"
  ((BASH_REMATCH[1] >= failures)) || fail "fewer than $failures link failures: $report"
  echo "${mode[*]:-stream}: $report in $((SECONDS - began)) s, SHA-256 ${got%% *} both ways"
}

# round_trip ADDRESS CENSUS FILE PROVIDER FAILURES INTERVAL makes a transfer to a new server, and checks
# that CENSUS then prints for that server what it did before.
round_trip() {
  start_server "$1"
  baseline "$2"
  transfer "${@:3}"
  await "the server is back to $before" same "$2" "$before"
  echo "the server is back to $before"
  stop_server
}
