# failover.sh VERB LISTEN [RUNTIME]: keeps the kubelet's socket, LISTEN, alive while criproxy is down.
# failover.sh follow UNIT CRIPROXY...: brings our files up to date before the kubelet's unit starts.
# The units call it. It needs no Python, because that may be what is broken.
#
# The bypass always listens on a name of its own. We put it in the kubelet's path by linking it to LISTEN,
# and criproxy takes the name back by a rename. Both are atomic, and neither side unlinks the other's socket.
# A serving criproxy holds a lock on LISTEN's folder, so that a live proxy is never displaced.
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

# A kubelet with a separate image service dials this link for images, so that they have a bypass of their own.
link_images() {
  target=$listen
  bypassed && target=$run/bypass-images.sock
  [ ! -S "$run/bypass-images.sock" ] || ln -sfT "${target#"$run"/}" "$run/images.sock"
}

engage() {
  if [ -S "$bypass" ] && ! bypassed; then
    (umask 077 && mkdir -p "${listen%/*}")
    flock -n "${listen%/*}" ln -fT "$bypass" "$listen" &&
      echo "<4>$1: the kubelet now reaches the runtime through the bypass, and no policy applies"
  fi
  link_images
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
  # This is refused while the machine shuts down, and rightly.
  [ -z "$fail_open" ] || bypassed || systemctl start --no-block criproxy-failover.service
}

guard() {
  deadline=$(($(centiseconds) + PATIENCE_SECONDS * 100))
  until serving || bypassed; do
    if [ "$(centiseconds)" -ge $deadline ]; then
      engage "criproxy hasn't served for $PATIENCE_SECONDS s"
      break
    fi
    sleep 0.2
  done
  serving || bypassed
}

# The kubelet keeps a connection for as long as it works. Ending the relay sends it back to the proxy.
# It sleeps first: a relay that ended before it had accepted its caller would be started again, for ever.
relay() {
  (while sleep 0.2; bypassed; do :; done; link_images; kill $$) &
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
  started) now >"$run/started" && link_images ;;
  follow) shift && follow "$@" ;;
  stopped) stopped ;;
  guard) guard ;;
  relay) relay "$3" ;;
  *) echo "unknown verb: $verb" >&2; exit 2 ;;
esac
