# failover.sh VERB LISTEN [RUNTIME]: has the bypass serve the kubelet's socket, LISTEN, while criproxy is down.
# failover.sh follow UNIT CRIPROXY...: brings our files up to date before the kubelet's unit starts.
# The units call it. It needs no Python, because that may be what is broken.
#
# systemd holds the socket, and gives it to both criproxy and the bypass. The bypass accepts callers for as long
# as the socket has the second name bypass.sock. We add that name, and criproxy removes it when it serves.
# A serving criproxy holds a lock on LISTEN's folder, so that a live proxy is never bypassed.
set -u
verb=$1 listen=$2
run=/run/criproxy
bypass=$run/bypass.sock

STEADY_SECONDS=30       # a run that served this long ends a series of crashes
LOOP_CRASHES=3          # this many in a series are a crash loop
FIRST_HOLD_SECONDS=10   # how long the bypass then stays; it doubles with each further crash
LONGEST_HOLD_SECONDS=300
FOLLOW_SECONDS=45       # half of what systemd allows the kubelet's unit
RETRY_SECONDS=2         # between starts that fail

[ "${MANAGERPID:-1}" = 1 ] || systemctl() { command systemctl --user "$@"; }
centiseconds() { read -r uptime _ </proc/uptime && echo $((${uptime%.*} * 100 + 1${uptime#*.} - 100)); }
now() { echo $(($(centiseconds) / 100)); }
bypassed() { [ "$listen" -ef "$bypass" ]; }
serving() { [ -d "${listen%/*}" ] && ! flock -n "${listen%/*}" true; }

engage() {
  bypassed || {
    flock -n "${listen%/*}" ln -fT "$listen" "$bypass" || return
    echo "<4>$1: the kubelet now reaches the runtime through the bypass, and no policy applies"
  }
  systemctl is-active --quiet criproxy-bypass.service || systemctl start --no-block criproxy-bypass.service
}

# Once `systemctl start criproxy` has returned, no new caller may fall to the bypass.
started() {
  now >"$run/started"
  bypassed || systemctl stop 'criproxy-bypass*.service'
}

# Each try of a proxy that crashes under traffic costs the kubelet its connection, so the tries get rarer.
count_crash() {
  crashes=0 hold=0
  [ -s "$run/crashes" ] && read -r crashes hold <"$run/crashes"
  [ $(($(now) - $1 - hold)) -ge $STEADY_SECONDS ] && crashes=0 hold=0
  crashes=$((crashes + 1))
  rm -f "$run/hold-back.env"
  if [ $crashes -ge $LOOP_CRASHES ]; then
    hold=$((hold ? hold * 2 : FIRST_HOLD_SECONDS))
    hold=$((hold > LONGEST_HOLD_SECONDS ? LONGEST_HOLD_SECONDS : hold))
    echo "CRIPROXY_TAKE_OVER_DELAY=${hold}s" >"$run/hold-back.env"
    engage "criproxy crashed $crashes times in a row"
  fi
  echo "$crashes $hold" >"$run/crashes"
}

# The kubelet's start waits for ours, and ours is queued again so soon after each failure that the kubelet
# might never get its turn. Cancelling the job, which has failed anyway, doesn't end the retries.
release_kubelet() {
  [ "$(systemctl list-jobs --no-legend kubelet.service 'k3s*.service' 'rke2-*.service')" ] || return
  systemctl list-jobs --no-legend criproxy.service | while read -r job _ kind _; do
    [ "$kind" != start ] || systemctl cancel "$job"
  done
}

stopped() {
  started_at=$(cat "$run/started" 2>/dev/null)
  rm -f "$run/started"
  fail_open=${FAIL_OPEN:-}
  if [ "$SERVICE_RESULT" = success ]; then
    rm -f "$run/crashes" "$run/hold-back.env"
  elif [ -z "$started_at" ]; then
    [ "$fail_open" ] && engage "criproxy can't start"
    bypassed && release_kubelet
    sleep $RETRY_SECONDS
  elif [ "$fail_open" ]; then
    count_crash "$started_at"
  fi
  # This is refused while the machine shuts down or the socket is being stopped, and rightly.
  [ -z "$fail_open" ] || bypassed || systemctl start --no-block --job-mode=fail criproxy-failover.service
}

guard() {
  exec 3<&- 4<&-  # the sockets, which a child that outlives us would keep open
  deadline=$(($(centiseconds) + PATIENCE_SECONDS * 100))
  until serving; do
    # Nobody can reach a socket whose file was deleted. This restarts us too, and a criproxy that is starting.
    [ -S "$listen" ] || { systemctl restart --no-block criproxy.socket; return; }
    if bypassed || [ "$(centiseconds)" -ge $deadline ]; then
      engage "criproxy hasn't served for $PATIENCE_SECONDS s"
      break
    fi
    sleep 0.2
  done
  serving || bypassed
}

# The kubelet keeps a connection for as long as it works. Ending the relay sends it back to the proxy.
relay() {
  bypassed || exit 0
  (while sleep 0.2; bypassed; do :; done; kill $$) &
  PATH=/usr/lib/systemd:/lib/systemd:$PATH exec systemd-socket-proxyd "$1"
}

# Our drop-in repeats the unit's command. Where criproxy can't renew that copy, it stays only while it is the newest.
follow() {
  unit=$1 drop_in=/etc/systemd/system/$1.d/zz-criproxy.conf
  shift
  timeout $FOLLOW_SECONDS "$@" follow-kubelet && exec touch -c "$drop_in"
  sources=$(systemctl show --value --property=FragmentPath --property=DropInPaths "$unit")
  [ "$(find -L $sources "${drop_in%/*}" -maxdepth 0 -cnewer "$drop_in" 2>&1)" ] || return
  grep -q ^ExecStart= "$drop_in" && sed -i /^ExecStart=/d "$drop_in" && systemctl daemon-reload &&
    echo "<4>criproxy can't run, so $unit starts without it"
}

case $verb in
  started) started ;;
  follow) shift && follow "$@" ;;
  stopped) stopped ;;
  guard) guard ;;
  relay) relay "$3" ;;
  *) echo "unknown verb: $verb" >&2; exit 2 ;;
esac
